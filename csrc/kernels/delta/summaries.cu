// The chunked form's first kernel: a ChunkSummary from each block, for all chunks side by side.
//
// Tensor cores form k k^T and q k^T. The triangular system is inverted in float32: its two diagonal halves by forward
// substitution, a thread to a column, and the corner below them by two products.
#include "kernels/delta/launchers.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::delta {
namespace {

// Nothing outlives such a decay, and sums of lower ones would leave too few bits for their differences.
constexpr float kLowestLogDecay = -40;
constexpr int kHalf = kChunk / 2;

template <class T, int kDim>
class SummaryBlock {
 public:
  using Matrix = float[kChunk][kChunk + 8];  // the padding spreads a strip's rows over the banks

  struct Shared {
    union {
      struct {
        SmemTile<kChunk, kDim> q, k;
      } tiles;
      struct {
        Matrix system, scores;
      } matrices;
    };
    alignas(16) float log_decays[kChunk];
    alignas(16) float totals[kChunk];  // of the log decays through each token, to the base 2
    alignas(16) float betas[kChunk];
  };

  TW_DEVICE SummaryBlock(const ChunkJob& job, Shared& shared)
      : job_(job),
        problem_(job.problem),
        shared_(shared),
        head_(blockIdx.x % problem_.value_heads),
        first_token_(blockIdx.x / problem_.value_heads % job.chunks * kChunk),
        batch_(blockIdx.x / problem_.value_heads / job.chunks),
        tokens_(problem_.tokens() - first_token_),
        key_col_(problem_.first_key_col(head_)) {}

  TW_DEVICE void run() const {
    const int thread = threadIdx.x, warp = thread / kWarpLanes;
    const Rows q = load(problem_.q), k = load(problem_.k);
    if (thread < kChunk) {
      const Gates gates = thread < tokens_ ? problem_.gates(batch_, first_token_ + thread, head_) : Gates{};
      shared_.log_decays[thread] = gates.log_decay < kLowestLogDecay ? kLowestLogDecay : gates.log_decay;
      shared_.betas[thread] = gates.beta;
    }
    keep(q, shared_.tiles.q, job_.q);
    keep(k, shared_.tiles.k, job_.k);
    __syncthreads();

    if (thread < kChunk) {
      float total = 0;
#pragma unroll 8
      for (int token = 0; token < kChunk; ++token) total += token <= thread ? shared_.log_decays[token] : 0;
      shared_.totals[thread] = total * math::kLog2E;
    }
    Strip<kChunk> overlaps[1] = {}, scores[1] = {};
    if (warp < kChunkWarps) {
      warp_gemm<T, kDim>(overlaps, shared_.tiles.k.left(warp * kFragment), shared_.tiles.k.right(0));
      warp_gemm<T, kDim>(scores, shared_.tiles.q.left(warp * kFragment), shared_.tiles.k.right(0));
    }
    __syncthreads();
    if (warp < kChunkWarps) store_decayed(overlaps[0], scores[0], warp);
    __syncthreads();
    invert();
    store_summary();
  }

 private:
  using Run = RegTile<kDTypeOf<T>, 1, 8>;
  // Eight lanes share a row.
  static constexpr int kRowsAtOnce = kChunkThreads / 8, kRuns = kDim / kTmaTileCols;
  using Rows = Vector<Run[kRuns], kChunk / kRowsAtOnce>;

  TW_DEVICE static int row_of(int lap) { return lap * kRowsAtOnce + threadIdx.x / 8; }
  TW_DEVICE static int col_of(int run) { return run * kTmaTileCols + threadIdx.x % 8 * 8; }

  // This thread's first run of q or k, and how far the chunk goes on from it.
  TW_DEVICE Window window_of(const TensorView& view) const {
    const Window chunk{view.at(batch_, first_token_, key_col_), view.row_stride, 2, tokens_, problem_.key_dim};
    return chunk.from(row_of(0), col_of(0));
  }

  TW_DEVICE static int count_at(const Window& window, int lap, int run) {
    return lap * kRowsAtOnce < window.rows ? window.cols - run * kTmaTileCols : 0;
  }

  TW_DEVICE Rows load(const TensorView& view) const {
    const Window window = window_of(view);
    Rows rows;
#pragma unroll
    for (int index = 0; index < kChunk / kRowsAtOnce * kRuns; ++index) {
      const int lap = index / kRuns, run = index % kRuns;
      rows[lap][run] =
          Run::template load_run<true>(window.at(lap * kRowsAtOnce, run * kTmaTileCols), 0, count_at(window, lap, run));
    }
    return rows;
  }

  // The first value head of a group also leaves the rows for the scan.
  TW_DEVICE void keep(const Rows& rows, SmemTile<kChunk, kDim>& tile, const TensorView& normalized) const {
    Window window = window_of(normalized);
    if (!problem_.normalize || head_ % problem_.group()) window.rows = 0;
#pragma unroll
    for (int lap = 0; lap < kChunk / kRowsAtOnce; ++lap) {
      float squares = 0;
#pragma unroll
      for (int at = 0; at < 8 * kRuns; ++at) {
        const float value = rows[lap][at / 8].value(0, at % 8);
        squares = math::multiply_add(value, value, squares);
      }
      const float factor = problem_.length_factor(sum_over_lanes<8>(squares));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        typename Run::Values values = rows[lap][run].widened();
        scale_all(values.values, factor);
        const Run scaled = Run::nearest(values);
        store_words<16>(tile.at(row_of(lap), col_of(run)), scaled.words[0]);
        scaled.template store_run<true>(window.at(lap * kRowsAtOnce, run * kTmaTileCols), count_at(window, lap, run));
      }
    }
  }

  TW_DEVICE void store_decayed(const Strip<kChunk>& overlaps, const Strip<kChunk>& scores, int warp) const {
    using Lanes = FragmentLayout;
    using Floats = Vector<float, Lanes::kRun>;
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      const int row = warp * kFragment + Lanes::row(own_row);
      const float total = shared_.totals[row], beta = shared_.betas[row];
#pragma unroll
      for (int run = 0; run < kChunk / Lanes::kPeriod; ++run) {
        const int col = run * Lanes::kPeriod + Lanes::first_col();
        const Floats earlier = reinterpret_cast<Floats&>(shared_.totals[col]);
        Floats of_system, of_scores;
#pragma unroll
        for (int at = 0; at < Lanes::kRun; ++at) {
          const int index = Lanes::index(own_row, run * Lanes::kRun + at);
          const float decay = math::exp2(total - earlier[at]);
          of_system[at] = col + at < row ? beta * overlaps[index] * decay : 0;
          of_scores[at] = col + at <= row ? scores[index] * decay : 0;
        }
        reinterpret_cast<Floats&>(shared_.matrices.system[row][col]) = of_system;
        reinterpret_cast<Floats&>(shared_.matrices.scores[row][col]) = of_scores;
      }
    }
  }

  // Of the first `count` entries of `row` and `column`.
  TW_DEVICE static float dot(const float* row, const float (&column)[kHalf], int count) {
    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < kHalf; first += 4) {
      if (first >= count) break;
      const auto four = *reinterpret_cast<const Vector<float, 4>*>(row + first);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        if (first + at < count) sums[at % 2] = math::multiply_add(four[at], column[first + at], sums[at % 2]);
      }
    }
    end_lookahead();
    return not_hoisted(sums[0] + sums[1]);
  }

  // out = sign * left @ right, for quarters of the system.
  TW_DEVICE static void multiply(const float* left, const float* right, float* out, float sign) {
    constexpr int kPitch = sizeof(Matrix) / sizeof(float) / kChunk, kRows = kHalf * kHalf / kChunkThreads;
    const int col = threadIdx.x % kHalf, first_row = threadIdx.x / kHalf * kRows;
    float column[kHalf];
#pragma unroll
    for (int row = 0; row < kHalf; ++row) column[row] = right[row * kPitch + col];
#pragma unroll 4
    for (int row = first_row; row < first_row + kRows; ++row)
      out[row * kPitch + col] = sign * dot(left + row * kPitch, column, kHalf);
    __syncthreads();
  }

  // From A to (I + A)^-1. The upper right quarter is scratch.
  TW_DEVICE void invert() const {
    Matrix& system = shared_.matrices.system;
    const int corner = threadIdx.x & kHalf, col = threadIdx.x % kHalf;
    float column[kHalf] = {};
    if (threadIdx.x < kChunk) {
#pragma unroll
      for (int row = 0; row < kHalf; ++row)
        column[row] = (row == col) - dot(&system[corner + row][corner], column, row);
    }
    __syncthreads();
    if (threadIdx.x < kChunk) {
#pragma unroll
      for (int row = 0; row < kHalf; ++row) system[corner + row][corner + col] = column[row];
    }
    __syncthreads();
    multiply(&system[kHalf][0], &system[0][0], &system[0][kHalf], 1);
    multiply(&system[kHalf][kHalf], &system[0][kHalf], &system[kHalf][0], -1);
  }

  TW_DEVICE void store_summary() const {
    using Values = typename Run::Values;
    ChunkSummary& summary = job_.summaries[blockIdx.x];
    constexpr int kRunsOfBlock = 2 * kFragment, kBlocksAtOnce = kChunkThreads / kRunsOfBlock;
    constexpr int kBlocks = ChunkSummary::kBlocksOfTriangle, kPlaces = kBlocks + ChunkSummary::kSpareBlocks;
    const int row = threadIdx.x % kRunsOfBlock / 2, col = threadIdx.x % 2 * 8;
#pragma unroll
    for (int lap = 0; lap < ceil_div(kPlaces, kBlocksAtOnce); ++lap) {
      const int place = lap * kBlocksAtOnce + threadIdx.x / kRunsOfBlock;
      if (place >= kPlaces) break;
      const auto store = [&](Triangle triangle, const Run& run) {
        const uint32_t block = ChunkSummary::first_block(triangle, 0) + place;
        reinterpret_cast<Run&>(summary.triangles[block / ChunkSummary::kAbreast * kFragment + row]
                                                [block % ChunkSummary::kAbreast * kFragment + col]) = run;
      };
      if (place >= kBlocks) {  // the scan copies the spare places too
        store(Triangle::kScores, Run{});
        break;
      }
      const int strip = (place >= 1) + (place >= 3) + (place >= 6);
      const int from_row = strip * kFragment + row;
      const int from_col = (place - ChunkSummary::first_block(Triangle::kSolver, strip)) * kFragment + col;
      store(Triangle::kScores, Run::nearest(reinterpret_cast<Values&>(shared_.matrices.scores[from_row][from_col])));
      Values solver = reinterpret_cast<Values&>(shared_.matrices.system[from_row][from_col]);
      const Values betas = reinterpret_cast<Values&>(shared_.betas[from_col]);
#pragma unroll
      for (int at = 0; at < 8; ++at) solver[at] *= betas[at];
      const Run leading = Run::nearest(solver);
#pragma unroll
      for (int at = 0; at < 8; ++at) solver[at] -= leading.value(0, at);
      store(Triangle::kSolver, leading);
      store(Triangle::kSolverRemainder, Run::nearest(solver));
    }
    if (const int token = threadIdx.x; token < kChunk) {
      summary.decays.from_start[token] = math::exp2(shared_.totals[token]);
      summary.decays.to_end[token] = math::exp2(shared_.totals[kChunk - 1] - shared_.totals[token]);
    }
  }

  const ChunkJob& job_;
  const DeltaRule& problem_;
  Shared& shared_;
  int head_;
  int first_token_;
  int batch_;
  int tokens_;  // from the chunk's first on
  int key_col_;
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(kChunkThreads, 4) summaries_kernel(const __grid_constant__ ChunkJob job) {
  pdl_wait();
  Block(read_on_use(job), block_shared<typename Block::Shared>()).run();
}

}  // namespace

void launch_summaries(const ChunkJob& job, Gpu& gpu) {
  with_chunk_instance(job.problem, [&]<class T, int kDim>() {
    using Block = SummaryBlock<T, kDim>;
    LaunchShape shape = pdl_launch(summary_count(job.problem), kChunkThreads);
    shape.shared_bytes = kBlockSharedBytes<typename Block::Shared>;
    launch<summaries_kernel<Block>>(gpu, shape, job);
  });
}

}  // namespace tilewright::delta
