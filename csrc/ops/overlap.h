// Refuses calls that would write memory which they also read, or write it twice.
#pragma once

#include "ops/checks.h"

namespace tilewright::ops {

// Arguments may share memory if all only read it, or all only raise it to a maximum.
enum class Access { kRead, kRaise, kWrite };

class OverlapCheck {
 public:
  void add(const Argument& argument, Access access) {
    const Tensor& tensor = argument.tensor;
    if (tensor.numel() == 0 || dry_run) return;
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t bytes = tensor.element_size();
    const auto begin =
        reinterpret_cast<intptr_t>(access == Access::kRead ? tensor.const_data_ptr() : tensor.mutable_data_ptr());
    Footprint print{{argument.name, argument.index}, access, begin, bytes, 0, 0};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t stride = strides[dim] * bytes, reach = (sizes[dim] - 1) * stride;
      print.length += reach;
      if (sizes[dim] > 1 && stride > print.pitch) std::tie(print.pitch, print.reach) = std::pair(stride, reach);
    }
    prints_.reserve(8);
    prints_.push_back(print);
  }

  void verify(const Checks& check) {
    std::ranges::sort(prints_, {}, &Footprint::begin);
    for (auto low = prints_.begin(); low != prints_.end(); ++low) {
      for (auto high = low + 1; high != prints_.end() && high->begin < low->begin + low->length; ++high) {
        if (low->access == high->access && low->access != Access::kWrite) continue;
        if (interleave(*low, *high, low->pitch) || interleave(*low, *high, high->pitch)) continue;
        const auto [other, written] = std::ranges::minmax(*low, *high, {}, &Footprint::access);
        check.fail(written.argument, " must not share memory with ", other.argument, ", got tensors that start ",
                   high->begin - low->begin, " bytes apart");
      }
    }
  }

 private:
  // In bytes. `pitch` is the largest stride, and `reach` how far that dimension goes.
  struct Footprint {
    Label argument;
    Access access;
    intptr_t begin;
    int64_t length;
    int64_t pitch;
    int64_t reach;

    int64_t width(int64_t of_pitch) const { return pitch == of_pitch ? length - reach : length; }
  };

  // Whether they are different columns of one table.
  static bool interleave(const Footprint& low, const Footprint& high, int64_t pitch) {
    if (pitch == 0) return false;
    const int64_t offset = (high.begin - low.begin) % pitch;
    return offset >= low.width(pitch) && offset + high.width(pitch) <= pitch;
  }

  std::vector<Footprint> prints_;
};

}  // namespace tilewright::ops
