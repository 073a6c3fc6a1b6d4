// The GEMM for many tokens, computed transposed: the weights are wgmma's A, unpacked in registers, and x its B.
//
// Tile: 64 rows for each of up to 4 warpgroups, by 32 to 256 tokens. A thread's two rows are neighbours, so that it
// stores them together.
// Warps: one thread loads x by TMA. Each consumer warp copies the bytes of its own 16 rows, a k-tile ahead, and unpacks
// one fragment while the tensor cores multiply the one before it.
// Pipeline: 4 or 8 stages of 64 columns of x.
// Order: K runs from first to last. Under stream-K a block goes on from its neighbour's accumulator, so the bits are
// those of a whole tile. Under split-K the last block adds the others' in order.
// On an H100, unpacking slabs for the shared mainloop takes 1.4 to 4 times as long.
#include "arch/atomics.cuh"
#include "arch/cp_async_sm80.cuh"
#include "arch/pdl.cuh"
#include "arch/prmt_sm80.cuh"
#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "kernels/ternary/launchers.cuh"
#include "tile/pipeline_sm90.cuh"

namespace tilewright::ternary {
namespace {

constexpr int kTmaTileCols = 64, kTmaTiles = kTileK / kTmaTileCols;
constexpr int kGroupBytes = kPq2.group_bytes(), kPackedTileBytes = kTileK / kPq2.group * kGroupBytes;

template <int kTokens>
struct Storage {
  // A k-tile is one lap of the pipeline or two, so each of its TMA tiles always has the same stage.
  static constexpr int kStages = kTokens > 128 ? kTmaTiles / 2 : kTmaTiles;

  char tma_tiles[kStages][kTokens * kTmaTileCols * 2];
  uint32_t weights[4 * most_warpgroups(kTokens)][2][kMmaRows][kPackedTileBytes / 4];
  Pipeline<kStages> pipeline;
};

struct Job {
  TensorMap x;
  Linear problem;
  GemmPlan plan;
  float4* partials;          // a tile's accumulator for each block that passes one on
  uint32_t* partials_ready;  // by how many of each block's warps
};

// A group's four values, as a table for byte permutations.
template <DType kDType>
struct Levels {
  uint32_t low;
  uint32_t high;

  TW_DEVICE static Levels of_scale(uint32_t bits) {
    const float scale = widen<DType::kFloat16>(bits);
    return {narrow_pair<kDType>(-scale, 0 * scale), narrow_pair<kDType>(scale, 2 * scale)};
  }

  // The weights of the two lowest codes of each halfword.
  TW_DEVICE void look_up(uint32_t codes, uint32_t& first, uint32_t& second) const {
    const uint32_t selectors = (codes & 0x30003) * 0x22 + ((codes & 0xc000c) * 0x880 + 0x10101010);
    first = permute_bytes(low, high, selectors);
    second = permute_bytes(low, high, selectors >> 16);
  }
};

template <DType kDType, int kTokens>
class GemmBlock {
 public:
  TW_DEVICE GemmBlock(const Job& job, Storage<kTokens>& storage, int warp)
      : job_(job), storage_(storage), warp_(warp) {}

  TW_DEVICE void produce() {
    PipelineState position;
    Piece piece;
    for (uint32_t index = 0; !(piece = job_.plan.piece(blockIdx.x, index)).empty(); ++index) {
      const int token = first_token(piece.tile);
      for (int col = piece.begin * kTileK; col < piece.end * kTileK; col += kTmaTileCols, position.advance(kStages)) {
        Barrier& full = storage_.pipeline.begin_loads(position, job_.plan.loaded_tokens * kTmaTileCols * 2);
        job_.x.load(storage_.tma_tiles[position.stage], {col, token, 0}, full);
      }
    }
  }

  TW_DEVICE void consume() {
    uint32_t parity = 0;
    Piece piece = job_.plan.piece(blockIdx.x, 0);
    int row = first_row(piece);
    copy_weights(row, piece.begin, parity);
    for (uint32_t index = 1; !piece.empty(); ++index) {
      const Piece next = job_.plan.piece(blockIdx.x, index);
      const int next_row = first_row(next);
      float accumulator[kTokens / 2] = {};
      if (piece.begin > 0 && job_.plan.splits == 1) add_partial(accumulator, blockIdx.x - 1);
      pin_registers<kTokens / 2>(accumulator);
      // The assembler would serialise the wgmmas of a loop that it sees a way around.
#pragma unroll 1
      for (int k_tile = piece.begin;; ++k_tile) {
        wait_for_copies<0>();
        __syncwarp();
        const bool last = k_tile + 1 == piece.end;
        copy_weights(last ? next_row : row, last ? next.begin : k_tile + 1, parity ^ 1);
        multiply_k_tile(accumulator, parity, k_tile > piece.begin);
        parity ^= 1;
        if (last) break;
      }
      wgmma_wait<0>();
      pin_registers<kTokens / 2>(accumulator);
      storage_.pipeline.arrive_empty({kStages - 1});
      if (piece.end < job_.plan.k_tiles) {
        store_partial(accumulator);
      } else {
#pragma unroll 1
        for (int split = 0; split + 1 < job_.plan.splits; ++split)
          add_partial(accumulator, split * job_.plan.tiles + piece.tile);
        store(accumulator, row + lane() / 4 * 2, first_token(piece.tile));
      }
      piece = next;
      row = next_row;
    }
  }

 private:
  using T = TypeOf<kDType>;

  TW_DEVICE static int lane() { return threadIdx.x % 32; }

  // Neighbouring blocks share their tokens, which are many more bytes than their weights.
  TW_DEVICE int first_token(uint32_t tile) const {
    return tile / uint32_t(job_.plan.row_tiles) * job_.plan.loaded_tokens;
  }
  TW_DEVICE int first_row(const Piece& piece) const {
    if (piece.empty()) return INT32_MAX;
    return piece.tile % uint32_t(job_.plan.row_tiles) * job_.plan.warpgroups * kWarpgroupRows + warp_ * kMmaRows;
  }

  // This lane's first four values. The next four follow those of the warp's other lanes.
  TW_DEVICE float4* partial_of(int block) const {
    return job_.partials + (block * 4 * job_.plan.warpgroups + warp_) * (kTokens / 8 * 32) + lane();
  }

  TW_DEVICE void store_partial(const float (&accumulator)[kTokens / 2]) const {
    float4* const runs = partial_of(blockIdx.x);
#pragma unroll
    for (int run = 0; run < kTokens / 8; ++run)
      runs[run * 32] = {accumulator[4 * run], accumulator[4 * run + 1], accumulator[4 * run + 2],
                        accumulator[4 * run + 3]};
    __syncwarp();
    if (lane() == 0) count_up(job_.partials_ready + blockIdx.x);
    __syncwarp();
  }

  // That block started no later than this one, and waits for no other until it has stored its partial.
  TW_DEVICE void add_partial(float (&accumulator)[kTokens / 2], int block) const {
    wait_for_count(job_.partials_ready + block, 4 * job_.plan.warpgroups);
    __syncwarp();
    const float4* const runs = partial_of(block);
#pragma unroll
    for (int run = 0; run < kTokens / 8; ++run) {
      const float4 four = __ldcg(runs + run * 32);
      accumulator[4 * run] += four.x, accumulator[4 * run + 1] += four.y, accumulator[4 * run + 2] += four.z,
          accumulator[4 * run + 3] += four.w;
    }
  }

  // Rows past the end keep whatever was there, and their results are not stored.
  TW_DEVICE void copy_weights(int row, int k_tile, uint32_t buffer) const {
    constexpr int kPieces = kPackedTileBytes / 8;
    static_assert(kPieces == 17);
    const Packed& packed = job_.problem.packed;
    const int rows = static_cast<int>(packed.rows) - row;
    const char* const corner = packed.row(row) + k_tile * kPackedTileBytes;
    const uint32_t target = shared_address(storage_.weights[warp_][buffer]);
    const auto copy = [&](int line, int piece) {
      if (line < rows)
        copy_async<8>(target + line * kPackedTileBytes + piece * 8, corner + line * packed.row_stride + piece * 8);
    };
#pragma unroll
    for (int line = 0; line < kMmaRows; line += 2) copy(line + lane() / 16, lane() % 16);
    if (lane() < kMmaRows) copy(lane(), kPieces - 1);
    commit_copies();
  }

  TW_DEVICE void multiply_k_tile(float (&accumulator)[kTokens / 2], uint32_t parity, bool follows_k_tile) {
    const auto* const rows = &storage_.weights[warp_][parity][lane() / 4 * 2];
    Levels<kDType> levels[2];
#pragma unroll
    for (int tma_tile = 0; tma_tile < kTmaTiles; ++tma_tile) {
      const int scale_byte = tma_tile / 2 * kGroupBytes;
#pragma unroll
      for (int half = 0; half < 2 && tma_tile % 2 == 0; ++half) {
        levels[half] = Levels<kDType>::of_scale(rows[half][scale_byte / 4] >> scale_byte % 4 * 8);
      }
      const SharedOperand<false> x(shared_address(storage_.tma_tiles[tma_tile % kStages]));
#pragma unroll
      for (int first_step = 0; first_step < 4; first_step += kStepsAtOnce) {
        uint32_t weights[kStepsAtOnce][4];
#pragma unroll
        for (int index = 0; index < 2 * kStepsAtOnce; ++index) {
          const int step = index / 2, half = index % 2,
                    byte = scale_byte + 2 + tma_tile % 2 * 16 + (first_step + step) * 4;
          const uint32_t* const words = rows[half] + byte / 4;
          const uint32_t codes = __funnelshift_r(words[0], byte % 4 ? words[1] : 0, lane() % 4 * 4 + byte % 4 * 8);
          levels[half].look_up(codes, weights[step][half], weights[step][2 + half]);
        }
        if (first_step == 0)
          storage_.pipeline.wait_full({tma_tile % kStages, kStages == kTmaTiles ? parity : tma_tile / kStages});
        pin_registers<4 * kStepsAtOnce>(weights[0]);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < kStepsAtOnce; ++step)
          wgmma<T, kTokens>(accumulator, weights[step], x, first_step + step, true);
        wgmma_commit();
        wgmma_wait<1>();
        if (first_step == 0 && (tma_tile > 0 || follows_k_tile))
          storage_.pipeline.arrive_empty({(tma_tile + kStages - 1) % kStages});
      }
    }
  }

  // The results of tokens that were not loaded hold anything.
  TW_DEVICE void store(const float (&accumulator)[kTokens / 2], int row, int tile_token) const {
    const Linear& problem = job_.problem;
    const int rows = static_cast<int>(problem.packed.rows) - row, token = tile_token + lane() % 4 * 2;
    const int tokens = at_most(problem.tokens() - tile_token, job_.plan.loaded_tokens) - lane() % 4 * 2;
    if (rows <= 0) return;
    const float biases[] = {problem.bias_of<kDType>(row), problem.bias_of<kDType>(row + (rows > 1))};
    char* const first = as_base_address(problem.out_at(token, row, 2));
#pragma unroll
    for (int index = 0; index < kTokens / 4; ++index) {
      const int below = index / 2 * 8 + index % 2;
      const float* const sum = accumulator + index / 2 * 4 + index % 2;
      const uint32_t pair = narrow_pair<kDType>(sum[0] + biases[0], sum[2] + biases[1]);
      char* const out = first + below * problem.packed.rows * 2;
      if (below < tokens && problem.packed.rows % 2 == 0) bits_at<4>(out) = pair;
      if (below < tokens && problem.packed.rows % 2) bits_at<2>(out) = pair;
      if (below < tokens && problem.packed.rows % 2 && rows > 1) bits_at<2>(out + 2) = pair >> 16;
    }
  }

  static constexpr int kStages = Storage<kTokens>::kStages;
  static constexpr int kStepsAtOnce = kTokens == 128 ? 2 : 4;  // as the registers allow

  const Job& job_;
  Storage<kTokens>& storage_;
  int warp_;
};

template <DType kDType, int kTokens>
__global__ void __launch_bounds__((most_warpgroups(kTokens) + 1) * kWarpgroupThreads, 1)
    gemm_kernel(const __grid_constant__ Job job) {
  auto& storage = aligned_shared<Storage<kTokens>>();
  const int warp = warp_index(), consumer_warps = 4 * job.plan.warpgroups;
  if (threadIdx.x == 0) {
    job.x.prefetch();
    storage.pipeline.initialise(consumer_warps);
  }
  __syncthreads();
  pdl_wait();

  GemmBlock<kDType, kTokens> block(job, storage, warp);
  if (warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (warp == consumer_warps && cute::elect_one_sync()) block.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kTokens > 160 ? 232 : kTokens > 128 ? 160 : 112)>();
    block.consume();
  }
}

}  // namespace

void launch_wgmma_sm90(const Linear& problem, const GemmPlan& plan, Gpu& gpu) {
  check_tile_count(plan.tiles);
  Job job{TensorMap::of_stack(problem.x, plan.loaded_tokens), problem, plan, nullptr, nullptr};
  if (padded_copy_bytes(problem.packed)) job.problem.packed = padded_copy(problem.packed, gpu);
  if (plan.partials_bytes()) {
    job.partials = static_cast<float4*>(gpu.scratch(plan.partials_bytes()));
    job.partials_ready = zeroed_counters(gpu, plan.blocks);
  }
  LaunchShape shape = pdl_launch(plan.blocks, (plan.warpgroups + 1) * kWarpgroupThreads);
  with_half_dtype(problem.x.dtype, [&]<DType kDType>() {
    with_constant<32, 64, 128, 160, 256>(plan.tile_tokens, [&]<int kTokens>() {
      shape.shared_bytes = kAlignedSharedBytes<Storage<kTokens>>;
      launch<gemm_kernel<kDType, kTokens>>(gpu, shape, job);
    });
  });
}

}  // namespace tilewright::ternary
