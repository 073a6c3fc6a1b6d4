// The private operators behind `explain`, `overridden` and `batch_invariant`.
#include "ops/dry_run.h"

#include <memory>

#include "ops/call.h"

namespace tilewright::ops {
namespace {

// For a GPU that is described, else for the GPU of that index, else for the CPU.
void begin_dry_run(const Sizes& described, std::optional<int64_t> index) {
  std::optional<DeviceInfo> gpu;
  if (!described.empty()) {
    const auto field = [&](int place) { return at_most(described.at(place), INT32_MAX); };
    gpu = {field(0), field(1), field(2), field(0) == 90 && !field(3), field(3) != 0, field(4)};
    gpu->blackwell_kernels = field(0) == 100 || field(0) == 103;
  } else if (index) {
    gpu = Executor("explain", *index).info;
  }
  delete std::exchange(dry_run, new DryRun{gpu, {}});
}

std::vector<std::string> end_dry_run() {
  const std::unique_ptr<DryRun> ended(std::exchange(dry_run, nullptr));
  return ended ? ended->report.fields : std::vector<std::string>{};
}

void set_overrides(int64_t fp8_candidate, int64_t row_tile, int64_t descending, int64_t swizzle_heads,
                   int64_t shared_mainloop, int64_t cutlass, int64_t shared_bytes) {
  const auto narrow = [](int64_t value) { return at_most(value, INT32_MAX); };
  overrides = {narrow(fp8_candidate),   narrow(row_tile), narrow(descending),  narrow(swizzle_heads),
               narrow(shared_mainloop), narrow(cutlass),  narrow(shared_bytes)};
}

void set_batch_invariant(bool enabled) { batch_invariant = enabled; }

const Operators operators{
    {"_set_batch_invariant(bool enabled) -> ()", kernel<set_batch_invariant>()},
    {"_begin_dry_run(int[] described, int? index) -> ()", kernel<begin_dry_run>()},
    {"_end_dry_run() -> str[]", kernel<end_dry_run>()},
    {"_override(int fp8_candidate=-1, int row_tile=-1, int descending=-1, int swizzle_heads=-1, int "
     "shared_mainloop=-1, int cutlass=-1, int shared_bytes=-1) -> ()",
     kernel<set_overrides>()},
};

}  // namespace
}  // namespace tilewright::ops
