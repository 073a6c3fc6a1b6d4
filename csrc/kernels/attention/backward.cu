// The backward pass on any GPU. A block takes one item: K stays in shared memory, and V, dK and dV in registers. For
// each query block the warps form the transposed weights and dS, and exchange both through shared memory. Then each
// adds to its part of dK and dV, and forms its part of a partial dQ while the next query block arrives.
#include "kernels/attention/semaphore.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/strips.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpLanes;

struct Parameters : BackwardCall {
  Heads q, k, v, grad_out, grad_k, grad_v;
};

// A warp's part of a GEMM's result, kWarpRows high. Warps beyond the result's width have none.
template <int kRows, int kCols, int kWarpRows>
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

template <class T, int kDim, bool kWithExtras>
class BackwardBlock {
 public:
  static constexpr bool kExtras = kWithExtras;
  static constexpr int kQueries = portable_backward_tile(kDim, kForAmd).queries;
  static constexpr int kKeys = portable_backward_tile(kDim, kForAmd).keys;

  struct Shared {
    SmemTile<kKeys, kDim> k;
    SmemTile<kQueries, kDim> q, grad_out;
    SmemTile<kKeys, 2 * kQueries> exchange;  // the weights, and beside them dS
    alignas(16) float log2_totals[kQueries], deltas[kQueries];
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
  using ScorePart = WarpPart<kKeys, kQueries, kFragment>;
  using KeyPart = WarpPart<kKeys, kDim, 2 * kFragment>;
  using QueryPart = WarpPart<kQueries, kDim, 2 * kFragment>;
  // Both stall their warp, so they are in different ones, and stall before the same barrier.
  static constexpr int kAcquiringThread = 0, kReleasingThread = kThreads - 1;

  TW_DEVICE bool drops() const { return kExtras && call_.layout.dropout.on(); }
  TW_DEVICE HeadRows own_keys() const { return key_rows(item_.sequence, item_.key_head, item_.block * kKeys); }

  TW_DEVICE void walk() {
    const HeadRows keys = own_keys();
    start_rows(shared_.k, call_.k, keys, call_.layout.dim);
    if (const int row = threadIdx.x; drops() && row < kKeys)
      shared_.key_words[row] = call_.layout.dropout.key_word(keys.batch, keys.head, keys.first + row);
    start_queries(item_.partner(0), item_.head);
    load_values();
    // With the head changing fastest, the next key block would be further ahead than L2 can bridge.
    const int steps = item_.partners * call_.plan.schedule.heads_per_item;
#pragma unroll 1
    for (int step = 0, partner = 0, head = item_.head; step < steps; ++step) {
      const int block = item_.partner(partner);
      finish_copies();
      if (ScorePart::exists()) exchange_scores(block * kQueries);
      // By now the step before has added its dQ, and this need not wait for it.
      if (threadIdx.x == kReleasingThread && step > 0) shared_.semaphores[(step - 1) % 2].release();
      if (threadIdx.x == kAcquiringThread)
        (shared_.semaphores[step % 2] = call_.template dq_semaphore<kExtras>(item_, {kQueries, kKeys}, block, head))
            .acquire();
      __syncthreads();

      const int row = KeyPart::row(), col = KeyPart::col();
      warp_gemm<T, kQueries>(grad_v_, shared_.exchange.left(row), shared_.grad_out.template right<true>(col));
      warp_gemm<T, kQueries>(grad_k_, shared_.exchange.left(row, kQueries), shared_.q.template right<true>(col));
      __syncthreads();

      if (++partner == item_.partners) partner = 0, ++head;
      if (step + 1 < steps) start_queries(item_.partner(partner), head);
      add_dq(step);
    }
    __syncthreads();
    if (threadIdx.x == kReleasingThread) shared_.semaphores[(steps - 1) % 2].release();
  }

  template <class Tile>
  TW_DEVICE void start_rows(Tile& tile, const Heads& tensor, const HeadRows& rows, int cols) {
    const char* const first = tensor.at(rows.batch, rows.first, rows.head);
    tile.template start_copies<kThreads>(rows.count, cols, [&](int row) { return first + row * tensor.row_stride; });
  }

  // Rows past the end are zeros throughout, and so add nothing although their weights are 1.
  TW_DEVICE void start_queries(int block, int head) {
    const HeadRows rows = query_rows(item_.sequence, head, block * kQueries);
    start_rows(shared_.q, call_.q, rows, call_.layout.dim);
    start_rows(shared_.grad_out, call_.grad_out, rows, call_.layout.value_dim);
    if (const int row = threadIdx.x; row < kQueries) {
      const int64_t index = call_.layout.statistic_index(rows.batch, rows.first + row, head);
      start_copy<4>(shared_.log2_totals + row, call_.workspace.log2_totals + index, row < rows.count);
      start_copy<4>(shared_.deltas + row, call_.workspace.deltas + index, row < rows.count);
      if (drops()) shared_.query_words[row] = call_.layout.dropout.query_word(rows.batch, head, rows.first + row);
    }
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
  static constexpr int kAtOnce = smaller(ScorePart::kWidth, kDim == 64 ? 64 : 32);

  // Of the query block that starts at `query`.
  TW_DEVICE void exchange_scores(int query) {
    const int row = ScorePart::row();
#pragma unroll 1
    for (int done = 0; done < ScorePart::kWidth; done += kAtOnce) {
      const int col = ScorePart::col() + done;
      Strip<kAtOnce> weights[1] = {}, grads[1] = {};
      warp_gemm<T, kDim>(weights, shared_.k.left(row), shared_.q.right(col));
      warp_gemm<T, kDim>(grads, values_, shared_.grad_out.right(col));
      if (drops()) {
        drop(grads[0], call_.layout.dropout, shared_.key_words + row, shared_.query_words + col);
        scale_all(grads[0], call_.layout.dropout.scale);
      }
      subtract_deltas(grads[0], shared_.deltas + col);
      if (call_.scoring.capped) cap_with_slopes(weights[0], grads[0], call_.scoring);
      restore_weights(weights[0], shared_.log2_totals + col, call_.scoring.outer,
                      call_.layout.template mask<kExtras>(item_.sequence), query + col, item_.block * kKeys + row);
      multiply_each(grads[0], weights[0]);
      if (drops()) drop(weights[0], call_.layout.dropout, shared_.key_words + row, shared_.query_words + col);
      shared_.exchange.template store_strip<T>(weights[0], row, col);
      shared_.exchange.template store_strip<T>(grads[0], row, kQueries + col);
    }
  }

  TW_DEVICE void add_dq(int step) {
    const int col = QueryPart::col();
    if (col >= call_.layout.dim) return;
    typename QueryPart::Accumulator accumulator = {};
    warp_gemm<T, kKeys>(accumulator, shared_.exchange.template left<true>(kQueries + QueryPart::row()),
                        shared_.k.template right<true>(col));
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
  RoundedStrips<1, kDim / kFragment> values_ = {};
  typename KeyPart::Accumulator grad_k_ = {}, grad_v_ = {};
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(kThreads, 1) backward(const __grid_constant__ Parameters call) {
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
      using Block = BackwardBlock<T, kDim, kExtras>;
      static_assert(sizeof(typename Block::Shared) <= kPortableSharedBytes);
      launch<backward<Block>>(gpu, {dim3(plan.blocks), kThreads, kBlockSharedBytes<typename Block::Shared>}, call);
    });
  });
}

}  // namespace tilewright::attention
