// The gate and its gradients between FP8 GEMMs. A block takes a tile of gates and that of their up projections, and
// casts what it makes of them from its registers.
#include "kernels/moe/cast_tile.cuh"
#include "kernels/moe/gate_runs.cuh"

namespace tilewright::moe {
namespace {

static_assert(kDotCols == 64, "eight lanes' runs");

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 2) cast_gate(CastGate call) {
  const int inner = call.first.cols / 2;
  const Tile tile(call.ptr, inner);
  if (tile.empty()) return;
  GateInputs<typename Tile::Run> pairs[Tile::kPatch];
  typename Tile::Patch gates, ups, activated;
#pragma unroll
  for (int index = 0; index < Tile::kPatch; ++index) {
    pairs[index] = {tile.load(call.first, tile.row(index), index),
                    tile.load(call.first, tile.row(index), index, inner)};
    tile.put(gates, index, pairs[index].gate);
    tile.put(ups, index, pairs[index].up);
  }
  if (call.kept.codes.data) {
    tile.store(gates, {call.kept.codes, call.kept.scales});
    tile.store(ups, {call.kept.codes, call.kept.scales}, inner);
  }
  with_quickest_unit(call.gating, call.gating.limit, [&](auto unit) {
#pragma unroll
    for (int index = 0; index < Tile::kPatch; ++index) {
      pairs[index].gate.forget_widened();
      pairs[index].up.forget_widened();
      tile.put(activated, index, pairs[index].activated(unit));
    }
  });
  tile.store(activated, {call.activated.codes, call.activated.scales});
}

template <class Run>
struct KeptRun {
  RegTile<DType::kByte, 1, Run::kCols> codes;
  float scale;

  TW_DEVICE static KeptRun load(const RowCasts& kept, int row, int col) {
    return {decltype(codes)::at(kept.codes, row, col), element<float>(kept.scales, row, col / kScaleBlock)};
  }

  TW_DEVICE Run dequantized() const {
    typename Run::Values values;
    decode_fp8_words(codes.words[0], kCastFormat, values.values);
#pragma unroll
    for (float& value : values.values) value *= scale;
    return Run::nearest(values);
  }
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 2) cast_gate_backward(CastGateBackward call) {
  using Run = typename Tile::Run;
  const int inner = call.grad.cols;
  const Tile tile(call.ptr, inner);
  if (tile.empty()) return;
  KeptRun<Run> gates[Tile::kPatch], ups[Tile::kPatch];
  Run grads[Tile::kPatch];
  float weights[Tile::kPatch];
#pragma unroll
  for (int index = 0; index < Tile::kPatch; ++index) {
    const int row = tile.row(index);
    gates[index] = KeptRun<Run>::load(call.kept, row, tile.col());
    ups[index] = KeptRun<Run>::load(call.kept, row, inner + tile.col());
    grads[index] = Run::at(call.grad, row, tile.col());
    weights[index] = element<float>(call.row_weights, row, 0);
  }
  typename Tile::Patch of_gates, of_ups, weighted;
  with_quickest_unit(call.gating, call.gating.limit, [&](auto unit) {
#pragma unroll
    for (int index = 0; index < Tile::kPatch; ++index) {
      auto gradients = GateInputs<Run>{gates[index].dequantized(), ups[index].dequantized()}.gradients(
          unit, grads[index], weights[index]);
      const float dot = sum_over_lanes<8>(gradients.dot);
      if (!tile.has_row(index)) gradients = {};
      if (tile.has_row(index) && threadIdx.x % 8 == 0)
        element<float>(call.dots, tile.row(index), tile.col() / kDotCols) = dot;
      tile.put(of_gates, index, gradients.gate);
      tile.put(of_ups, index, gradients.up);
      tile.put(weighted, index, gradients.weighted);
    }
  });
  tile.store(weighted, {.columns = call.weighted.columns});
  tile.store(of_gates, call.grad_first);
  tile.store(of_ups, call.grad_first, inner);
}

}  // namespace

void run_on_gpu(const CastGate& problem, Gpu& gpu) {
  with_half_dtype(problem.first.dtype, [&]<DType kDType>() {
    using Tile = CastTile<kDType>;
    launch<cast_gate<Tile>>(gpu, Tile::launch_shape(problem.blocks, problem.first.cols / 2), problem);
  });
}

void run_on_gpu(const CastGateBackward& problem, Gpu& gpu) {
  with_half_dtype(problem.grad.dtype, [&]<DType kDType>() {
    using Tile = CastTile<kDType>;
    launch<cast_gate_backward<Tile>>(gpu, Tile::launch_shape(problem.blocks, problem.grad.cols), problem);
  });
}

}  // namespace tilewright::moe
