// The chunked form's second kernel, which carries the state from chunk to chunk. With a ChunkSummary's names:
//
//   updates = solver @ (v - d * k @ S)
//   out     = scale * (d * q @ S + scores @ updates)
//   S       = d[last] * S + k^T @ (d[last] / d * updates)
//
// Tile: a chunk by 64 columns of the state. All is computed transposed, so that each result is the left operand of the
// next GEMM and never leaves the registers.
// Warps: each holds 16 columns of the state in float32, and rounds a copy for each GEMM. The first line's product also
// takes what the rounding of its two operands lost.
// Pipeline: the next chunk's k, v and summary arrive in a second stage, and its q once this one's is used.
// With kHelped, four more warps in front do all the copying.
// Order: one warp takes a column's chunks from first to last.
#include "kernels/delta/launchers.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::delta {
namespace {

template <class T, int kDim, bool kHelped>
class ScanBlock {
 public:
  static constexpr int kThreads = (1 + kHelped) * kChunkThreads, kResident = kHelped ? 1 : 2;
  static constexpr int kStages = kForAmd ? 1 : 2;  // AMD has no asynchronous copies, and 64 KB

  struct Stage {
    SmemTile<kChunk, kDim> k;
    SmemTile<kChunk, kScanCols> v;  // and then the output
    SmemTile<ChunkSummary::kRows, kChunk> triangles;
    ChunkSummary::Decays decays;
  };
  struct Shared {
    SmemTile<kChunk, kDim> q;
    Stage stages[kStages];
  };
  static_assert(sizeof(Shared) <= (kForAmd ? 64 : 99) << 10);

  TW_DEVICE ScanBlock(const ChunkJob& job, Shared& shared)
      : job_(job),
        problem_(job.problem),
        shared_(shared),
        part_(problem_.part(blockIdx.x, kScanCols)),
        key_col_(problem_.first_key_col(part_.head)),
        value_col_(part_.head * problem_.value_dim + part_.first_col) {}

  TW_DEVICE void run() {
    const bool copies = !kHelped || threadIdx.x < kChunkThreads;
    const bool multiplies = kHelped ? !copies : threadIdx.x < kChunkWarps * kWarpLanes;
    if (multiplies && problem_.first_state)
      for_each_of_state([&](float& held, int64_t at) { held = problem_.first_state[at]; });
    if (copies) start_q(0);
    if (copies && kStages > 1) start_stage(0);
#pragma unroll 1
    for (int chunk = 0; chunk < job_.chunks; ++chunk) {
      Stage& stage = shared_.stages[chunk % kStages];
      const bool copies_next = copies && chunk + 1 < job_.chunks;
      if (kStages == 1) __syncthreads(), start_stage(chunk);
      finish_copies();
      if (kStages > 1 && copies_next) start_stage(chunk + 1);
      Strip<kChunk> out[1] = {}, recalled[1] = {};
      if (multiplies) read_state(stage, out, recalled);
      __syncthreads();
      if (copies_next) start_q(chunk + 1);
      if (multiplies) advance(stage, out, recalled[0]);
      __syncthreads();
      if (copies) store_output(stage, chunk);
    }
    if (multiplies) for_each_of_state([&](float& held, int64_t at) { problem_.last_state[at] = held; });
  }

 private:
  using Lanes = FragmentLayout;
  static constexpr int kSteps = kChunk / kFragment;
  using Tokens = RoundedStrips<1, kSteps>;

  TW_DEVICE static int warp_col() { return (threadIdx.x - kHelped * kChunkThreads) / kWarpLanes * kFragment; }
  TW_DEVICE int tokens_from(int chunk) const { return problem_.tokens() - chunk * kChunk; }

  template <class Body>
  TW_DEVICE void for_each_of_state(Body body) {
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      const int col = part_.first_col + warp_col() + Lanes::row(own_row);
      const int features = col < problem_.value_dim ? problem_.key_dim - Lanes::first_col() : 0;
      int64_t at = problem_.state_index(part_.batch, part_.head, Lanes::first_col()) + col;
#pragma unroll
      for (int run = 0; run < kDim / Lanes::kPeriod; ++run, at += int64_t{Lanes::kPeriod} * problem_.value_dim) {
        if (run * Lanes::kPeriod >= features) break;
#pragma unroll
        for (int step = 0; step < Lanes::kRun; ++step)
          body(state_[0][Lanes::index(own_row, run * Lanes::kRun + step)], at + step * problem_.value_dim);
      }
    }
  }

  template <class Tile>
  TW_DEVICE void start_rows(Tile& tile, const char* first, int64_t stride, int rows, int cols) const {
    tile.template start_copies<kChunkThreads>(rows, cols, [&](int row) { return first + row * stride; });
  }

  TW_DEVICE void start_keys(SmemTile<kChunk, kDim>& tile, const TensorView& view, int chunk) const {
    start_rows(tile, view.at(part_.batch, chunk * kChunk, key_col_), view.row_stride, tokens_from(chunk),
               problem_.key_dim);
  }

  TW_DEVICE void start_q(int chunk) const { start_keys(shared_.q, job_.q, chunk); }

  TW_DEVICE void start_stage(int chunk) const {
    Stage& stage = shared_.stages[chunk % kStages];
    const ChunkSummary& summary =
        job_.summaries[(int64_t{part_.batch} * job_.chunks + chunk) * problem_.value_heads + part_.head];
    start_keys(stage.k, job_.k, chunk);
    start_rows(stage.v, problem_.v.at(part_.batch, chunk * kChunk, value_col_), problem_.v.row_stride,
               tokens_from(chunk), problem_.value_dim - part_.first_col);
    start_rows(stage.triangles, reinterpret_cast<const char*>(summary.triangles), sizeof summary.triangles[0],
               ChunkSummary::kRows, kChunk);
    if (const uint32_t byte = 16 * threadIdx.x; byte < sizeof stage.decays)
      start_copy<16>(reinterpret_cast<char*>(&stage.decays) + byte,
                     reinterpret_cast<const char*>(&summary.decays) + byte, true);
  }

  TW_DEVICE static void scale_tokens(Strip<kChunk>& strip, const float (&factors)[kChunk]) {
#pragma unroll
    for (int run = 0; run < kChunk / Lanes::kPeriod; ++run) {
      const auto own =
          reinterpret_cast<const Vector<float, Lanes::kRun>&>(factors[run * Lanes::kPeriod + Lanes::first_col()]);
#pragma unroll
      for (int index = 0; index < Lanes::kRows * Lanes::kRun; ++index)
        strip[run * Lanes::kRows * Lanes::kRun + index] *= own[index % Lanes::kRun];
    }
  }

  TW_DEVICE static Tokens rounded(const Strip<kChunk>& strip) {
    Tokens tokens;
    round_to_fragments<T>(strip, tokens.fragments[0]);
    return tokens;
  }

  // What rounding the strip to `leading` has lost.
  TW_DEVICE static Tokens remainder(const Strip<kChunk>& strip, const Tokens& leading) {
    Strip<kChunk> lost;
#pragma unroll
    for (int index = 0; index < kSteps * Lanes::kValues; ++index) {
      const uint32_t pair = leading.fragments[0][index / Lanes::kValues][index % Lanes::kValues / 2];
      lost[index] = strip[index] - widen<kDTypeOf<T>>(pair >> index % 2 * 16 & 0xffff);
    }
    return rounded(lost);
  }

  // result += sum of the parts @ triangle^T, without the blocks above the diagonal.
  template <Triangle kTriangle>
  TW_DEVICE static void add_triangle(Strip<kChunk>& result, const Stage& stage, const auto&... parts) {
    const auto triangles = stage.triangles.right(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int strip = step; strip < kSteps; ++strip) {
        const int block = ChunkSummary::first_block(kTriangle, strip) + step;
        const Mma::Operand right = triangles.at(block / ChunkSummary::kAbreast, block % ChunkSummary::kAbreast);
        (Mma::add<T>(result + strip * Lanes::kValues, parts.at(0, step), right), ...);
        end_lookahead();
      }
    }
  }

  TW_DEVICE void read_state(const Stage& stage, Strip<kChunk> (&by_q)[1], Strip<kChunk> (&by_k)[1]) const {
    RoundedStrips<1, kDim / kFragment> state;
    round_to_fragments<T>(state_[0], state.fragments[0]);
    warp_gemm<T, kDim>(by_k, state, stage.k.right(0));
    warp_gemm<T, kDim>(by_q, state, shared_.q.right(0));
  }

  TW_DEVICE void advance(Stage& stage, Strip<kChunk> (&out)[1], Strip<kChunk>& errors) {
    scale_tokens(errors, stage.decays.from_start);
    stage.v.for_each_transposed(
        warp_col(), [&](int index, uint16_t& bits) { errors[index] = widen<kDTypeOf<T>>(bits) - errors[index]; });
    Strip<kChunk> updates = {};
    const Tokens leading = rounded(errors);
    add_triangle<Triangle::kSolverRemainder>(updates, stage, leading);
    add_triangle<Triangle::kSolver>(updates, stage, remainder(errors, leading), leading);

    scale_tokens(out[0], stage.decays.from_start);
    add_triangle<Triangle::kScores>(out[0], stage, rounded(updates));
    stage.v.for_each_transposed(
        warp_col(), [&](int index, uint16_t& bits) { bits = narrow<kDTypeOf<T>>(problem_.scale * out[0][index]); });

    scale_tokens(updates, stage.decays.to_end);
    scale_all(state_[0], stage.decays.from_start[kChunk - 1]);
    warp_gemm<T, kChunk>(state_, rounded(updates), stage.k.template right<true>(0));
  }

  TW_DEVICE void store_output(const Stage& stage, int chunk) const {
    const int col = threadIdx.x % 8 * 8, rows = part_.first_col + col < problem_.value_dim ? tokens_from(chunk) : 0;
    char* const first = problem_.out.at(part_.batch, chunk * kChunk, value_col_) + 2 * col;
#pragma unroll
    for (int lap = 0; lap < kChunk * 8 / kChunkThreads; ++lap) {
      const int row = lap * (kChunkThreads / 8) + threadIdx.x / 8;
      uint32_t words[4];
      load_words<16>(words, stage.v.at(row, col));
      if (row < rows) store_words<16>(first + row * problem_.out.row_stride, words);
    }
  }

  const ChunkJob& job_;
  const DeltaRule& problem_;
  Shared& shared_;
  const DeltaRule::Part part_;
  const int key_col_;
  const int value_col_;
  Strip<kDim> state_[1] = {};
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(Block::kThreads, Block::kResident) scan_kernel(const __grid_constant__ ChunkJob job) {
  pdl_wait();
  Block(read_on_use(job), block_shared<typename Block::Shared>()).run();
}

}  // namespace

void launch_scan(const ChunkJob& job, Gpu& gpu) {
  with_chunk_instance(job.problem, [&]<class T, int kDim>() {
    const auto launch_with = [&]<class Block>() {
      LaunchShape shape = pdl_launch(job.problem.parts(kScanCols), Block::kThreads);
      shape.shared_bytes = kBlockSharedBytes<typename Block::Shared>;
      launch<scan_kernel<Block>>(gpu, shape, job);
    };
    if (scan_is_helped(job.problem, gpu.info)) return launch_with.template operator()<ScanBlock<T, kDim, !kForAmd>>();
    launch_with.template operator()<ScanBlock<T, kDim, false>>();
  });
}

}  // namespace tilewright::delta
