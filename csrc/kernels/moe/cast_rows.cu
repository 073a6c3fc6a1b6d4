// Casts sorted rows to FP8, or the tokens that they come from.
#include "kernels/moe/cast_tile.cuh"

namespace tilewright::moe {
namespace {

template <class Tile>
__global__ void TW_LAUNCH_BOUNDS(Tile::kThreads, sizeof(typename Tile::Patch) > 128 ? 1 : 4) cast_rows(CastRows call) {
  const Tile tile(call.ptr, call.rows.values.cols);
  if (tile.empty()) return;
  int sources[Tile::kPatch];
#pragma unroll
  for (int index = 0; index < Tile::kPatch; ++index) sources[index] = call.source_of(tile.row(index));
  typename Tile::Patch values;
#pragma unroll
  for (int index = 0; index < Tile::kPatch; ++index)
    tile.put(values, index, tile.load(call.rows.values, sources[index], index));
  tile.store(values, call.out);
}

}  // namespace

void run_on_gpu(const CastRows& problem, Gpu& gpu) {
  const TensorView& values = problem.rows.values;
  with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32>(values.dtype, [&]<DType kDType>() {
    using Tile = CastTile<kDType>;
    launch<cast_rows<Tile>>(gpu, Tile::launch_shape(problem.blocks, values.cols), problem);
  });
}

}  // namespace tilewright::moe
