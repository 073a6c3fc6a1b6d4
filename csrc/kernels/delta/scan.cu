// The chunked form's second kernel, which carries the state from chunk to chunk. With a ChunkSummary's names:
//
//   updates = solver @ (v - d * k @ S)
//   out     = scale * (d * q @ S + scores @ updates)
//   S       = d[last] * S + k^T @ (d[last] / d * updates)
//
// Tile: a chunk by 64 columns of the state. All is computed transposed, so that each result is the left operand of the
// next GEMM and never leaves the registers.
// Warps: each holds 16 columns of the state in float32, and rounds a copy for each GEMM.
// Pipeline: the next chunk's k, v and summary arrive in a second stage, and its q once this one's is used.
// Order: one warp takes a column's chunks from first to last.
#include "kernels/delta/launchers.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::delta {
namespace {

template <class T, int kDim>
class ScanBlock {
 public:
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
    const bool multiplies = threadIdx.x < kChunkWarps * kWarpLanes;
    if (multiplies && problem_.first_state)
      for_each_of_state([&](float& held, int64_t at) { held = problem_.first_state[at]; });
    start_q(0);
    if (kStages > 1) start_stage(0);
#pragma unroll 1
    for (int chunk = 0; chunk < job_.chunks; ++chunk) {
      Stage& stage = shared_.stages[chunk % kStages];
      if (kStages == 1) __syncthreads(), start_stage(chunk);
      finish_copies();
      if (kStages > 1 && chunk + 1 < job_.chunks) start_stage(chunk + 1);
      Strip<kChunk> out[1] = {}, recalled[1] = {};
      if (multiplies) read_state(stage, out, recalled);
      __syncthreads();
      if (chunk + 1 < job_.chunks) start_q(chunk + 1);
      if (multiplies) advance(stage, out, recalled[0]);
      __syncthreads();
      store_output(stage, chunk);
    }
    if (multiplies) for_each_of_state([&](float& held, int64_t at) { problem_.last_state[at] = held; });
  }

 private:
  using Lanes = FragmentLayout;
  static constexpr int kSteps = kChunk / kFragment;
  using Tokens = RoundedStrips<1, kSteps>;

  TW_DEVICE static int warp_col() { return threadIdx.x / kWarpLanes * kFragment; }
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

  // result += tokens @ triangle^T, without the blocks above the diagonal.
  template <bool kScores>
  TW_DEVICE static void add_triangle(Strip<kChunk>& result, const Tokens& tokens, const Stage& stage) {
    const auto triangles = stage.triangles.right(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Mma::Operand left = tokens.at(0, step);
#pragma unroll
      for (int strip = step; strip < kSteps; ++strip) {
        Mma::add<T>(result + strip * Lanes::kValues, left,
                    kScores ? triangles.at(ChunkSummary::scores_strip(strip), ChunkSummary::scores_step(step))
                            : triangles.at(strip, step));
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
    add_triangle<false>(updates, rounded(errors), stage);

    scale_tokens(out[0], stage.decays.from_start);
    add_triangle<true>(out[0], rounded(updates), stage);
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
__global__ void TW_LAUNCH_BOUNDS(kChunkThreads, 2) scan_kernel(const __grid_constant__ ChunkJob job) {
  pdl_wait();
  Block(read_on_use(job), block_shared<typename Block::Shared>()).run();
}

}  // namespace

void launch_scan(const ChunkJob& job, Gpu& gpu) {
  with_chunk_instance(job.problem, [&]<class T, int kDim>() {
    using Block = ScanBlock<T, kDim>;
    LaunchShape shape = pdl_launch(job.problem.parts(kScanCols), kChunkThreads);
    shape.shared_bytes = kBlockSharedBytes<typename Block::Shared>;
    launch<scan_kernel<Block>>(gpu, shape, job);
  });
}

}  // namespace tilewright::delta
