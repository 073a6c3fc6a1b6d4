// The backward pass on any GPU. A block takes one item: K stays in shared memory, and dK and dV in registers. For each
// query block the warps form the transposed weights and dS, and add to dK and dV. Then each forms its part of a partial
// dQ while the next query block arrives.
//
// With short heads a warp holds all features of its keys, and only dS passes through shared memory. With longer ones
// the weights do too, and a warp takes more keys and fewer features, which needs fewer loads.
// With room, V stays in shared memory too, and the queries come in two stages or in a larger tile.
#include <variant>

#include "kernels/attention/semaphore.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/strips.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::attention {
namespace {

struct Parameters : BackwardCall {
  Heads q, k, v, grad_out, grad_k, grad_v;
};

// A warp's part of a GEMM's result, kWarpRows high. Warps beyond the result's width have none.
template <int kWarps, int kRows, int kCols, int kWarpRows>
struct WarpPart {
  static constexpr int kStrips = kWarpRows / kFragment, kWarpsDown = kRows / kWarpRows;
  static constexpr int kWidth = larger(kCols / (kWarps / kWarpsDown), kFragment);
  using Accumulator = Strip<kWidth>[kStrips];

  TW_DEVICE static int row(int strip = 0) {
    return threadIdx.x / kWarpLanes % kWarpsDown * kWarpRows + strip * kFragment;
  }
  TW_DEVICE static int col() { return threadIdx.x / kWarpLanes / kWarpsDown * kWidth; }
  TW_DEVICE static bool exists() { return kWidth * (kWarps / kWarpsDown) == kCols || col() < kCols; }
};

template <class T, int kDim, bool kWithExtras, bool kRoomy>
class BackwardBlock {
 public:
  static constexpr bool kExtras = kWithExtras;
  static constexpr int kQueries = portable_backward_tile(kDim, kForAmd, kRoomy).queries;
  static constexpr int kKeys = portable_backward_tile(kDim, kForAmd, kRoomy).keys;
  // Two small blocks on an SM compute during each other's barriers and loads.
  static constexpr int kThreads = kDim == 64 && !kForAmd ? 128 : 256, kWarps = kThreads / kWarpLanes;
  static constexpr bool kWholeKeys = kDim == 64 && kKeys / kWarps >= kFragment;
  static constexpr int kScoreRows = kWholeKeys ? kKeys / kWarps : kRoomy && kDim == 128 ? 2 * kFragment : kFragment;
  static constexpr bool kValuesInRegisters = kScoreRows == kFragment && !kRoomy;
  static constexpr int kStages = kRoomy && kDim == 128 ? 2 : 1;
  static constexpr int kGradScoresCol = kWholeKeys ? 0 : kQueries;

  struct Shared {
    SmemTile<kKeys, kDim> k;
    [[no_unique_address]] std::conditional_t<kValuesInRegisters, std::monostate, SmemTile<kKeys, kDim>> v;
    SmemTile<kQueries, kDim> q[kStages], grad_out[kStages];
    SmemTile<kKeys, kGradScoresCol + kQueries> exchange;  // dS, after the weights if they pass too
    alignas(16) float log2_totals[kStages][kQueries], deltas[kStages][kQueries];
    Item item;
    Semaphore semaphores[2];                                                                   // of even and odd steps
    alignas(32) uint32_t query_words[kExtras ? kQueries : 1], key_words[kExtras ? kKeys : 1];  // of dropout
  };

  TW_DEVICE BackwardBlock(const Parameters& call, Shared& shared) : call_(call), shared_(shared), item_(shared.item) {}

  TW_DEVICE void run() {
    if (item_.partners > 0) walk();
    if (drops()) {
#pragma unroll
      for (auto& strip : grad_v_) scale_all(strip, call_.layout.dropout.scale);
    }
    if (call_.plan.parts > 1) return add_dkv();
    const HeadRows rows = own_keys();
#pragma unroll
    for (int strip = 0; strip < KeyPart::kStrips; ++strip) {
      const int row = KeyPart::row(strip), col = KeyPart::col();
      scale_all(grad_k_[strip], call_.scale);
      store_strip<T>(grad_v_[strip], call_.grad_v, rows, row, col, call_.layout.value_dim - col);
      store_strip<T>(grad_k_[strip], call_.grad_k, rows, row, col, call_.layout.dim - col);
    }
  }

 private:
  using ScorePart = WarpPart<kWarps, kKeys, kQueries, kScoreRows>;
  using KeyPart = WarpPart<kWarps, kKeys, kDim, kWholeKeys ? kScoreRows : 2 * kFragment>;
  using QueryPart = WarpPart<kWarps, kQueries, kDim, 2 * kFragment>;
  // Both stall their warp, so they are in different ones.
  static constexpr int kAcquiringThread = 0, kReleasingThread = kThreads - 1;

  TW_DEVICE bool drops() const { return kExtras && call_.layout.dropout.on(); }
  TW_DEVICE HeadRows own_keys() const { return key_rows(item_.sequence, item_.key_head, item_.block * kKeys); }

  TW_DEVICE void walk() {
    const HeadRows keys = own_keys();
    start_rows(shared_.k, call_.k, keys, call_.layout.dim);
    if (const int row = threadIdx.x; drops() && row < kKeys)
      shared_.key_words[row] = call_.layout.dropout.key_words(keys.batch, keys.head)[keys.first + row];
    start_queries(rows_at({}));
    if constexpr (kValuesInRegisters) {
      load_values();
    } else {
      start_rows(shared_.v, call_.v, keys, call_.layout.value_dim);
    }
    if constexpr (kWholeKeys || kStages > 1) start_grads(rows_at({}));
    Walk at;
    const int steps = item_.partners * call_.plan.schedule.heads_per_item;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int block = item_.partner(at.step), head = item_.head + at.head;
      stage_ = step % kStages;
      const auto start_next = [&] {
        at.advance(item_.walks_down, item_.partners, call_.plan.schedule.heads_per_item);
        if (step + 1 == steps) return;
        start_queries(rows_at(at), (step + 1) % kStages);
        if constexpr (kWholeKeys || kStages > 1) start_grads(rows_at(at), (step + 1) % kStages);
      };
      // By now the step before has added its dQ, and its release need not wait for that.
      const auto pass_semaphores = [&] {
        if (threadIdx.x == kReleasingThread && step > 0) shared_.semaphores[(step - 1) % 2].release();
        if (threadIdx.x != kAcquiringThread) return;
        Semaphore& own = shared_.semaphores[step % 2];
        (own = call_.template dq_semaphore<kExtras>(item_, {kQueries, kKeys}, block, head)).acquire();
      };
      finish_copies();
      typename QueryPart::Accumulator dq = {};
      // Of the two warps on a scheduler, one adds to dQ while the other has a GEMM to run.
      const bool adds_early = !kRoomy || threadIdx.x < kThreads / 2;
      if constexpr (kWholeKeys) {
        take_whole_keys(block * kQueries);
        pass_semaphores();
        __syncthreads();
        start_next();
        form_dq(dq);
        add_dq(dq, step);
      } else if constexpr (kStages > 1) {
        start_next();
        pass_semaphores();
        exchange_scores(block * kQueries);
        __syncthreads();
        if (adds_early) form_dq(dq), add_dq(dq, step);
        add_to_dk();
        if (!adds_early) form_dq(dq), add_dq(dq, step);
        add_to_dv();
      } else {
        // dO arrives during the scores, and the next Q and the additions to dQ travel during dV's GEMM.
        start_grads(rows_at(at));
        exchange_scores(block * kQueries);
        __syncthreads();
        pass_semaphores();  // here the other warps can go on with the GEMMs
        add_to_dk();
        form_dq(dq);
        __syncthreads();
        start_next();
        if (adds_early) add_dq(dq, step);
        add_to_dv();
        if (!adds_early) add_dq(dq, step);
      }
    }
    __syncthreads();
    if (threadIdx.x == kReleasingThread) shared_.semaphores[(steps - 1) % 2].release();
  }

  TW_DEVICE HeadRows rows_at(Walk at) const {
    return query_rows(item_.sequence, item_.head + at.head, item_.partner(at.step) * kQueries);
  }

  template <class Tile>
  TW_DEVICE void start_rows(Tile& tile, const Heads& tensor, const HeadRows& rows, int cols) {
    const char* const first = tensor.at(rows.batch, rows.first, rows.head);
    tile.template start_copies<kThreads>(rows.count, cols, [&](int row) { return first + row * tensor.row_stride; });
  }

  // Rows past the end are zeros throughout, and so add nothing although their weights are 1.
  TW_DEVICE void start_queries(const HeadRows& rows, int stage = 0) {
    start_rows(shared_.q[stage], call_.q, rows, call_.layout.dim);
    if (const int row = threadIdx.x; row < kQueries) {
      const int64_t index = call_.layout.statistic_index(rows.batch, rows.first + row, rows.head);
      start_copy<4>(shared_.log2_totals[stage] + row, call_.workspace.log2_totals + index, row < rows.count);
      start_copy<4>(shared_.deltas[stage] + row, call_.workspace.deltas + index, row < rows.count);
      if (drops()) shared_.query_words[row] = call_.layout.dropout.query_words(rows.batch, rows.head)[rows.first + row];
    }
  }

  TW_DEVICE void start_grads(const HeadRows& rows, int stage = 0) {
    start_rows(shared_.grad_out[stage], call_.grad_out, rows, call_.layout.value_dim);
  }

  TW_DEVICE void load_values() {
    const HeadRows rows = own_keys();
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      const int row = ScorePart::row() + Lanes::row(own_row);
      const int cols = row < rows.count ? call_.layout.value_dim - Lanes::first_col() : 0;
      const char* const first = call_.v.at(rows.batch, rows.first + row, rows.head) + 2 * Lanes::first_col();
#pragma unroll
      for (int col = 0; col < kDim; col += Lanes::kPeriod) {
        const int index = Lanes::index(own_row, col % kFragment / Lanes::kPeers);
        if (col < cols) load_words<2 * Lanes::kRun>(values_.fragments[0][col / kFragment] + index / 2, first + 2 * col);
      }
    }
  }

  // The columns of scores that the registers have room for. As a local constant it crashes CUDA 12.8's compiler.
  static constexpr int kAtOnce = smaller(ScorePart::kWidth, kDim == 64 && kValuesInRegisters ? 64 : 32);

  TW_DEVICE void form_grad_weights(Strip<kAtOnce> (&grads)[ScorePart::kStrips], int col) {
    if constexpr (kValuesInRegisters) {
      warp_gemm<T, kDim>(grads, values_, shared_.grad_out[stage_].right(col));
    } else {
      warp_gemm<T, kDim>(grads, shared_.v.left(ScorePart::row()), shared_.grad_out[stage_].right(col));
    }
  }

  // Both take the query block that starts at `query`.
  TW_DEVICE void take_whole_keys(int query) {
    constexpr int kStrips = ScorePart::kStrips;
#pragma unroll 1
    for (int col = 0; col < kQueries; col += kAtOnce) {
      Strip<kAtOnce> weights[kStrips] = {}, grads[kStrips] = {};
      warp_gemm<T, kDim>(weights, shared_.k.left(ScorePart::row()), shared_.q[stage_].right(col));
      form_grad_weights(grads, col);
      RoundedStrips<kStrips, kAtOnce / kFragment> rounded_weights, rounded_grads;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        weigh(weights[strip], grads[strip], query, ScorePart::row(strip), col);
        shared_.exchange.template store_strip<T>(grads[strip], ScorePart::row(strip), col);
        round_to_fragments<T>(weights[strip], rounded_weights.fragments[strip]);
        round_to_fragments<T>(grads[strip], rounded_grads.fragments[strip]);
      }
      warp_gemm<T, kAtOnce>(grad_v_, rounded_weights, shared_.grad_out[stage_].template right<true>(0, col));
      warp_gemm<T, kAtOnce>(grad_k_, rounded_grads, shared_.q[stage_].template right<true>(0, col));
    }
  }

  // The whole block calls it, and waits in it for dO.
  TW_DEVICE void exchange_scores(int query) {
    const int row = ScorePart::row();
    Strip<ScorePart::kWidth> scores[ScorePart::kStrips] = {};
    if (ScorePart::exists()) warp_gemm<T, kDim>(scores, shared_.k.left(row), shared_.q[stage_].right(ScorePart::col()));
    if constexpr (kStages == 1) finish_copies();
    if (!ScorePart::exists()) return;
#pragma unroll
    for (int done = 0; done < ScorePart::kWidth; done += kAtOnce) {
      const int col = ScorePart::col() + done;
      Strip<kAtOnce> grads[ScorePart::kStrips] = {};
      form_grad_weights(grads, col);
#pragma unroll
      for (int strip = 0; strip < ScorePart::kStrips; ++strip) {
        Strip<kAtOnce> weights;
#pragma unroll
        for (int index = 0; index < kAtOnce / kFragment * Lanes::kValues; ++index)
          weights[index] = scores[strip][done / kFragment * Lanes::kValues + index];
        weigh(weights, grads[strip], query, ScorePart::row(strip), col);
        shared_.exchange.template store_strip<T>(weights, ScorePart::row(strip), col);
        shared_.exchange.template store_strip<T>(grads[strip], ScorePart::row(strip), kGradScoresCol + col);
      }
    }
  }

  // Turns a strip's scores into the weights, and their gradient into dS. It starts at `row` and `col` of the tile.
  TW_DEVICE void weigh(Strip<kAtOnce>& weights, Strip<kAtOnce>& grads, int query, int row, int col) {
    if (drops()) {
      drop(grads, call_.layout.dropout, shared_.key_words + row, shared_.query_words + col);
      scale_all(grads, call_.layout.dropout.scale);
    }
    subtract_deltas(grads, shared_.deltas[stage_] + col);
    if (call_.scoring.capped) cap_with_slopes(weights, grads, call_.scoring);
    restore_weights(weights, shared_.log2_totals[stage_] + col, call_.scoring.outer,
                    call_.layout.template mask<kExtras>(item_.sequence), query + col, item_.block * kKeys + row);
    multiply_each(grads, weights);
    if (drops()) drop(weights, call_.layout.dropout, shared_.key_words + row, shared_.query_words + col);
  }

  TW_DEVICE void add_to_dk() {
    warp_gemm<T, kQueries>(grad_k_, shared_.exchange.left(KeyPart::row(), kGradScoresCol),
                           shared_.q[stage_].template right<true>(KeyPart::col()));
  }

  TW_DEVICE void add_to_dv() {
    warp_gemm<T, kQueries>(grad_v_, shared_.exchange.left(KeyPart::row()),
                           shared_.grad_out[stage_].template right<true>(KeyPart::col()));
  }

  TW_DEVICE void form_dq(typename QueryPart::Accumulator& accumulator) {
    const int col = QueryPart::col();
    if (col >= call_.layout.dim) return;
    warp_gemm<T, kKeys>(accumulator, shared_.exchange.template left<true>(kGradScoresCol + QueryPart::row()),
                        shared_.k.template right<true>(col));
  }

  TW_DEVICE void add_dq(const typename QueryPart::Accumulator& accumulator, int step) {
    const int col = QueryPart::col();
    if (col >= call_.layout.dim) return;
    const Semaphore semaphore = shared_.semaphores[step % 2];
#pragma unroll
    for (int strip = 0; strip < QueryPart::kStrips; ++strip) {
      add_strip<QueryPart::kWidth>(accumulator[strip], call_.workspace.dq_accumulator, semaphore, QueryPart::row(strip),
                                   col);
    }
  }

  TW_DEVICE void add_dkv() {
    const Semaphore semaphore = call_.dkv_semaphore(item_, {kQueries, kKeys});
    if (threadIdx.x == kAcquiringThread) semaphore.acquire();
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < KeyPart::kStrips; ++strip) {
      const int row = KeyPart::row(strip), col = KeyPart::col();
      add_strip<KeyPart::kWidth>(grad_v_[strip], call_.workspace.dkv_accumulator, semaphore, row, col);
      add_strip<KeyPart::kWidth>(grad_k_[strip], call_.workspace.dkv_accumulator, semaphore, row, kDim + col);
    }
    __syncthreads();
    if (threadIdx.x == kReleasingThread) semaphore.release();
  }

  const Parameters& call_;
  Shared& shared_;
  const Item& item_;
  int stage_;
  RoundedStrips<1, kDim / kFragment> values_ = {};
  typename KeyPart::Accumulator grad_k_ = {}, grad_v_ = {};
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(Block::kThreads, 256 / Block::kThreads)
    backward(const __grid_constant__ Parameters call) {
  auto& shared = block_shared<typename Block::Shared>();
  if (threadIdx.x == 0) {
    // Blocks may start in any order, and an item must not wait for one that has yet to start.
    const uint32_t number = atomicAdd(call.workspace.claimed, 1u);
    if (number >= call.items() || !call.plan.schedule.template find<Block::kExtras>(call.layout, number, shared.item))
      shared.item = Item::end();
  }
  __syncthreads();
  if (!shared.item.is_end()) Block(read_on_use(call), shared).run();
}

}  // namespace

void launch_backward(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  const Parameters call{{problem, plan, workspace}, problem.q,      problem.k,     problem.v,
                        problem.grad_out,           problem.grad_k, problem.grad_v};
  with_type_and_extras(problem.layout, [&]<class T, bool kExtras>() {
    with_constant<64, 128, 256>(plan.dims.keys, [&]<int kDim>() {
      with_room<has_roomy_backward(kDim, kExtras)>(plan, [&]<bool kRoomy>() {
        using Block = BackwardBlock<T, kDim, kExtras, kRoomy>;
        static_assert(sizeof(typename Block::Shared) <= (kRoomy ? kRoomySharedBytes : kPortableSharedBytes));
        launch<backward<Block>>(gpu, {dim3(plan.blocks), Block::kThreads, kBlockSharedBytes<typename Block::Shared>},
                                call);
      });
    });
  });
}

}  // namespace tilewright::attention
