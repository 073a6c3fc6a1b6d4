#pragma once
#include <cstdlib>
inline int tune(const char* name, int fallback) { const char* v = std::getenv(name); return v && *v ? std::atoi(v) : fallback; }
inline long long* trace_slot() { const char* v = std::getenv("TRACE"); return v ? (long long*)std::atoll(v) : nullptr; }
#if defined(__CUDACC__)
__device__ inline void trace(long long* p, int i) { if (p) { long long t; unsigned s; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); asm("mov.u32 %0, %%smid;" : "=r"(s)); p[blockIdx.x * 8 + i] = t; if (i == 0) p[blockIdx.x * 8 + 7] = s; } }
#endif
