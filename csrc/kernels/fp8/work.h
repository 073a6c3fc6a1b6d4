// What a launch must do, and which kernels can do it.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/fp8/instances.h"

namespace tilewright::fp8 {

// Of simplified operands.
struct Work {
  const Options& options;
  std::span<const Operands> operands;
  bool batched;
  Widths alignment{kSectorBytes, kSectorBytes, kSectorBytes};  // that every row has
  bool stores = false;
  bool transposes = false;
  int64_t elements = 0;

  Work(const Options& options, std::span<const Operands> operands, bool batched)
      : options(options), operands(operands), batched(batched) {
    for (const Operands& tensor : operands) {
      alignment = {std::min({alignment.load, tensor.x.alignment(), options.activation_input.alignment()}),
                   smaller(alignment.store, tensor.out.alignment()),
                   smaller(alignment.store_t, tensor.out_t.alignment())};
      stores |= tensor.out.data != nullptr;
      transposes |= tensor.out_t.data != nullptr;
      elements += tensor.x.layers * tensor.x.rows * tensor.x.cols;
    }
  }

  int64_t tiles(const Geometry& geometry) const {
    int64_t count = 0;
    for (const Operands& tensor : operands) count += tile_count(tensor.x, geometry.rows(), geometry.cols());
    return count;
  }
};

// The operands of the launch that starts at `first`, simplified.
inline std::vector<Operands> batch_from(const CastBatch& problem, int64_t first) {
  const auto begin = problem.operands.begin() + first;
  std::vector<Operands> batch(begin, begin + at_most(problem.operands.end() - begin, BatchJob::kCapacity));
  Options options = problem.options;
  for (Operands& tensor : batch) simplify(options, tensor);
  return batch;
}

inline bool can_run(const TileSpec& spec, const Work& work) {
  const Options& options = work.options;
  const Geometry& geometry = spec.geometry;
  if (spec.mode != options.mode || spec.input != options.input || spec.batched != work.batched) return false;
  if (spec.widths.load > work.alignment.load || spec.widths.store > work.alignment.store) return false;
  if (work.transposes && (!spec.transposes() || spec.widths.store_t > work.alignment.store_t)) return false;
  if (has_column_sums(spec.mode)) {
    return geometry.patch_rows == kSumming.patch_rows && geometry.groups == kSumming.groups;
  }
  if (spec.mode == Mode::kBlocks) {
    const bool any_height = !work.transposes && options.block != Block::kSquare;
    return geometry.cols() == kBlockSize && (any_height || geometry.rows() == kBlockSize);
  }
  return true;
}

}  // namespace tilewright::fp8
