// A small kernel on each tile type that every GPU has.
#include "harness.cuh"
#include "tile/smem_tile.cuh"
#include "tile/staged_tile.cuh"

constexpr int kThreads = 64;

// The threads' 4 x 8 patches cover 32 x 64.
TW_DEVICE int patch_row() { return threadIdx.x / 8 * 4; }
TW_DEVICE int patch_col() { return threadIdx.x % 8 * 8; }

template <DType kDType>
TW_DEVICE RegTile<kDType, 4, 8> own_patch(const TensorView& view) {
  RegTile<kDType, 4, 8> patch;
  patch.template load<kAnyAlignment>(whole(view).from(patch_row(), patch_col()));
  return patch;
}

template <DType kDType>
__global__ void transpose_in_registers(Views views) {
  own_patch<kDType>(views.a).transposed().template store<4>(whole(views.out).from(patch_col(), patch_row()));
}

template <DType kDType>
__global__ void copy_through_staging(Views views) {
  __shared__ StagedTile<32, 64, 0, element_bytes(kDType), 4> staged;
  staged.put(own_patch<kDType>(views.a), patch_row(), patch_col());
  __syncthreads();
  staged.template store<kAnyAlignment, kThreads>(whole(views.out), true);
}

EXPORT(transpose_1, 1, kThreads, transpose_in_registers<DType::kByte>)
EXPORT(transpose_2, 1, kThreads, transpose_in_registers<DType::kBFloat16>)
EXPORT(transpose_4, 1, kThreads, transpose_in_registers<DType::kFloat32>)
EXPORT(stage_1, 1, kThreads, copy_through_staging<DType::kByte>)
EXPORT(stage_2, 1, kThreads, copy_through_staging<DType::kBFloat16>)
EXPORT(stage_4, 1, kThreads, copy_through_staging<DType::kFloat32>)

// A row of float32 to float16, in runs.
__global__ void narrow_runs(Views views) {
  const int col = 8 * threadIdx.x, count = at_most(views.a.cols - col, 8);
  const auto run = RegTile<DType::kFloat32, 1, 8>::load_run<false>(views.a.at(0, col), views.a.col_stride, count);
  RegTile<DType::kFloat16, 1, 8>::nearest(run.widened()).store_run<false>(views.out.at(0, col), count);
}
EXPORT(narrow_row, 1, kThreads, narrow_runs)

// Of each patch's rows, and then of its columns.
__global__ void find_magnitudes(Views views) {
  const auto patch = own_patch<DType::kBFloat16>(views.a);
  patch.row_magnitudes().store<4>(whole(views.out).from(threadIdx.x, 0));
  patch.column_magnitudes().store<4>(whole(views.out).from(threadIdx.x, 4));
}
EXPORT(magnitudes, 1, kThreads, find_magnitudes)

struct Tiles {
  SmemTile<64, 64> a, b, out;
};

TW_DEVICE Tiles& loaded_tiles(const Views& views) {
  Tiles& tiles = block_shared<Tiles>();
  tiles.a.start_copies<kThreads>(views.a.rows, views.a.cols, [&](int row) { return views.a.at(row, 0); });
  tiles.b.start_copies<kThreads>(views.b.rows, views.b.cols, [&](int row) { return views.b.at(row, 0); });
  finish_copies();
  return tiles;
}

// In the order of its bytes.
__global__ void dump_smem_tile(Views views) {
  const auto* const words = reinterpret_cast<const uint32_t*>(&loaded_tiles(views).a);
  for (int word = threadIdx.x; word < 64 * 32; word += kThreads)
    reinterpret_cast<uint32_t*>(views.out.data)[word] = words[word];
}
EXPORT(dump, 1, kThreads, dump_smem_tile)

// out = left @ right.T in float32, and b = that in bfloat16, by way of a tile.
template <bool kLeftTransposed, bool kRightTransposed>
__global__ void multiply_tiles(Views views) {
  Tiles& tiles = loaded_tiles(views);
  for (int row = threadIdx.x / kWarpLanes * kFragment; row < 64; row += kThreads / kWarpLanes * kFragment) {
    Strip<64> accumulator[1] = {};
    warp_gemm<BFloat16, 64>(accumulator, tiles.a.left<kLeftTransposed>(row), tiles.b.right<kRightTransposed>(0));
    for (int own = 0; own < FragmentLayout::kRows; ++own)
      store_row<float>(accumulator[0], own, views.out.at(row + FragmentLayout::row(own), 0), 64);
    tiles.out.store_strip<BFloat16>(accumulator[0], row, 0);
  }
  __syncthreads();
  for (int col = 0; col < 64; ++col) {
    char* const stored = reinterpret_cast<char*>(&tiles.out) + tiles.out.moved(0, threadIdx.x, col);
    element<uint16_t>(views.b, threadIdx.x, col) = bits_at<2>(stored);
  }
}
EXPORT(mma_00, 1, kThreads, multiply_tiles<false, false>)
EXPORT(mma_01, 1, kThreads, multiply_tiles<false, true>)
EXPORT(mma_10, 1, kThreads, multiply_tiles<true, false>)
EXPORT(mma_11, 1, kThreads, multiply_tiles<true, true>)
