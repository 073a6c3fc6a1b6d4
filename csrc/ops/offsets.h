// The `ptr` argument of the segment GEMMs.
#pragma once

#include "gemm/problem.h"
#include "ops/call.h"

namespace tilewright::ops {

inline Offsets as_offsets(const Tensor& ptr) { return {as_indices(ptr)}; }

inline void check_ptr_values(const Checks& check, const Offsets& ptr, int64_t rows) {
  for (int index = 0; index <= ptr.groups(); ++index) {
    if (ptr.entry_valid(index, rows)) continue;
    if (ptr[index] < 0 || ptr[index] > rows) {
      check.fail("ptr[", index, "] must be within 0..M = 0..", rows, ", got ", ptr[index]);
    }
    check.fail("ptr[", index, "] must be at least the entry before it, ", ptr[index - 1], ", got ", ptr[index]);
  }
}

// Returns the number of groups.
inline int64_t check_ptr(const Checks& check, const Tensor& ptr, const Argument& rows) {
  check.dense({"ptr", ptr});
  check.rank({"ptr", ptr}, 1, "[G + 1]");
  check.indices({"ptr", ptr});
  if (!ptr.is_cpu() && !same_device(rows.tensor, ptr)) {
    check.fail("ptr must be on the CPU or the device of ", rows, ", ", device_text(rows.tensor), ", got ",
               device_text(ptr));
  }
  if (ptr.size(0) < 1 || ptr.size(0) > gemm::kMaxGroups + 1) {
    check.fail("ptr must have G + 1 entries, with G within 0..", gemm::kMaxGroups, ", got ", ptr.size(0));
  }
  if (const auto readable = values_to_check(ptr)) check_ptr_values(check, as_offsets(*readable), rows.tensor.size(0));
  return ptr.size(0) - 1;
}

// For a GEMM with the matrices of `other`.
inline int64_t check_ptr(const Checks& check, const Tensor& ptr, const Argument& rows, const Tensor& other) {
  const int64_t groups = check_ptr(check, ptr, rows);
  if (groups != other.size(0)) {
    check.fail("ptr must have one entry more than other has matrices, ", other.size(0) + 1, ", got ", groups + 1);
  }
  return groups;
}

// `ptr` where the executor's kernels can read it.
inline Offsets place_offsets(const Tensor& ptr, Executor& executor) {
  const Offsets offsets = as_offsets(ptr);
  if (!executor.on_gpu() || !ptr.is_cpu()) return offsets;
  std::vector<int64_t> entries(offsets.groups() + 1);
  for (int index = 0; index <= offsets.groups(); ++index) entries[index] = offsets[index];
  return {{executor.upload_argument("ptr", entries.data(), entries.size() * sizeof(int64_t)), true, 1, offsets.rows}};
}

}  // namespace tilewright::ops
