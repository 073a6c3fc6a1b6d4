#undef _FORTIFY_SOURCE  // which forbids a jump to another stack

#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <stdexcept>

extern "C" const char emulated_namespace[] = EMULATED_NAMESPACE;

namespace emulation {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 64 << 10;

enum class State { kReady, kAtWarp, kAtBlock, kEnded };

// Threads switch by long jumps, since swapcontext makes a system call.
struct Thread {
  bool started = false;
  State state;
  jmp_buf resume;
  alignas(16) char stack[kStackBytes];
};

Thread threads[kMaxThreads];
const void* shown[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* current_kernel;
bool votes, verdict;

void suspend(State state) {
  Thread& own = threads[threadIdx.x];
  own.state = state;
  if (!_setjmp(own.resume)) _longjmp(scheduler, 1);
}

void run_kernels() {
  for (;;) {
    (*current_kernel)();
    suspend(State::kEnded);
  }
}

void resume(int index) {
  Thread& thread = threads[threadIdx.x = index];
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_kernels, 0);
  setcontext(&context);
}

int count_in(State state, int begin, int end) {
  return std::count_if(threads + begin, threads + end, [=](const Thread& thread) { return thread.state == state; });
}

// A warp runs as far as it can before the next starts, so a missing barrier changes the result.
void run_warp(int begin, int end) {
  for (int waiting = 1; waiting > 0;) {
    for (int index = begin; index < end; ++index) {
      if (threads[index].state != State::kEnded) resume(index);
    }
    waiting = count_in(State::kAtWarp, begin, end);
    if (waiting % kLanes) throw std::logic_error("emulation: only part of a warp came to an exchange");
  }
}

void run_block(int count, bool backwards) {
  for (int index = 0; index < count; ++index) threads[index].state = State::kReady;
  const int warps = (count + kLanes - 1) / kLanes;
  while (count_in(State::kEnded, 0, count) < count) {
    votes = true;
    for (int step = 0; step < warps; ++step) {
      const int begin = (backwards ? warps - 1 - step : step) * kLanes;
      run_warp(begin, std::min(begin + kLanes, count));
    }
    verdict = votes;
  }
}

}  // namespace

void run_grid(dim3 blocks, int count, const std::function<void()>& kernel) {
  if (count < 1 || count > kMaxThreads || !blocks.x || !blocks.y) throw std::logic_error("emulation: no such grid");
  gridDim = blocks;
  blockDim = count;
  current_kernel = &kernel;
  try {
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block(count, blockIdx.x % 2);
    }
  } catch (...) {
    for (Thread& thread : threads) thread.started = false;
    throw;
  }
}

bool wait_for_block(bool vote) {
  votes &= vote;
  suspend(State::kAtBlock);
  return verdict;
}

void meet_warp(const void* own, const std::function<void(const void* const* lanes)>& read) {
  shown[threadIdx.x] = own;
  suspend(State::kAtWarp);
  read(shown + threadIdx.x / kLanes * kLanes);
  suspend(State::kAtWarp);
}

}  // namespace emulation
