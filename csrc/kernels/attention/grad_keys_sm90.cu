// dK and dV on Hopper, for values of more than 128 features. grad_queries_sm90.cu forms dQ.
//
// Tile: 64 keys by 64 queries. Either dK or dV fills a warpgroup's registers.
// Warps: one claims items and loads the query blocks, and one loads K and V. One consumer warpgroup forms P and dV, and
// passes P to the other, which forms dS and dK.
// Pipelines: two stages of Q and dO, and one of K and V.
// Order: a warpgroup walks an item's query blocks as schedule.h fixes. Items that share a key block add in head order.
#include "kernels/attention/backward_sm90.cuh"
#include "kernels/attention/strips.cuh"

namespace tilewright::attention {
namespace {

template <class T, int kDim, bool kExtras>
struct GradKeysKernel {
  using Inputs = BackwardInputs<kDim, kDim, kExtras>;
  using StripMask = typename Inputs::StripMask;
  static constexpr int kQueries = Inputs::kQueries, kKeys = Inputs::kKeys, kSlabs = kDim / kSlabCols;

  struct Parameters : Inputs::Call {
    Heads grad_k, grad_v;
  };

  // A step's weights times the cap's slopes, each for the same thread of the other warpgroup. They are part of the
  // queries' stage, and free when it is.
  struct Exchange {
    Vector<float> factors[Inputs::kStages][kQueries / 8][kWarpgroupThreads];
  };

  struct Shared : Inputs::Tiles, Exchange, Inputs::Signals {};

  template <bool kOfKeys>
  class Consumer {
   public:
    TW_DEVICE Consumer(const Parameters& call, Shared& shared, int warp) : call_(call), shared_(shared), warp_(warp) {}

    TW_DEVICE void run() {
      PipelineState in_queue, keys_at;
      while (true) {
        const Item& item = shared_.queue.peek(in_queue);
        if (same_in_warp(item.head) < 0) return;
#pragma unroll
        for (float& sum : gradient_) sum = 0;
        if (const int partners = same_in_warp(item.partners); partners > 0) {
          shared_.key_pipeline.wait_full(keys_at);
          Inputs::walk(call_, item, partners, warp_ * kFragment,
                       [&](const StripMask& mask, int query, int key) { take_step(mask, query, key); });
          shared_.key_pipeline.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        send_gradient(item);
        shared_.queue.pop(in_queue);
      }
    }

   private:
    TW_DEVICE void take_step(const StripMask& mask, int query, int key) {
      const int stage = queries_at_.stage;
      Strip<kQueries> scores;  // transposed; for dK, their gradient before the softmax's
      shared_.query_pipeline.wait_full(queries_at_);
      start_gemm_nt<T>(scores, kOfKeys ? shared_.v : shared_.k, 0, (kOfKeys ? shared_.grad_out : shared_.q)[stage]);
      wgmma_wait<0>();
      pin_registers<kQueries / 2>(scores);
      if constexpr (kOfKeys) {
        subtract_deltas(scores, shared_.deltas[stage]);
        multiply_by_factors(scores);
      } else {
        weigh_and_send(scores, mask, query, key);
      }
      Rounded rounded[kQueries / kFragment];
      round_to_fragments<T>(scores, rounded);
      start_gemm_nn<T>(gradient_, rounded, (kOfKeys ? shared_.q : shared_.grad_out)[stage]);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(gradient_);
      shared_.query_pipeline.arrive_empty(queries_at_);
      queries_at_.advance(Inputs::kStages);
    }

    TW_DEVICE void weigh_and_send(Strip<kQueries>& scores, const StripMask& mask, int query, int key) {
      const auto weigh = [&] {
        restore_weights(scores, shared_.log2_totals[queries_at_.stage], call_.scoring.outer, mask, query, key);
      };
      if (call_.scoring.capped) {
        Strip<kQueries> factors;
#pragma unroll
        for (float& factor : factors) factor = 1;
        cap_with_slopes(scores, factors, call_.scoring);
        weigh();
        multiply_each(factors, scores);
        send_factors(factors);
      } else {
        weigh();
        send_factors(scores);
      }
    }

    TW_DEVICE int exchange_barrier() const { return 3 + 4 * queries_at_.stage + warp_; }

    TW_DEVICE void send_factors(const Strip<kQueries>& factors) {
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const float* const four = factors + 4 * run;
        shared_.factors[queries_at_.stage][run][threadIdx.x % kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
      }
      arrive_at_threads(exchange_barrier(), 64);
    }

    TW_DEVICE void multiply_by_factors(Strip<kQueries>& grads) {
      sync_threads(exchange_barrier(), 64);
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const Vector<float> factors = shared_.factors[queries_at_.stage][run][threadIdx.x % kWarpgroupThreads];
#pragma unroll
        for (int index = 0; index < 4; ++index) grads[4 * run + index] *= factors.values[index];
      }
    }

    TW_DEVICE void send_gradient(const Item& item) {
      const int cols = kOfKeys ? call_.layout.dim : call_.layout.value_dim;
      if (call_.plan.parts == 1) {
        if (kOfKeys) scale_all(gradient_, call_.scale);
        const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
        return store_strip<T>(gradient_, kOfKeys ? call_.grad_k : call_.grad_v, rows, warp_ * kFragment, 0, cols);
      }
      const Semaphore semaphore = call_.dkv_semaphore(item, {kQueries, kKeys}, kOfKeys);
      const bool leads = threadIdx.x % kWarpgroupThreads == 0;
      if (leads) semaphore.acquire();
      sync_threads(1 + kOfKeys, kWarpgroupThreads);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab * kSlabCols >= cols) break;
        add_strip<kSlabCols>(gradient_ + slab * kSlabCols / 2, call_.workspace.dkv_accumulator, semaphore,
                             warp_ * kFragment, (kOfKeys * kSlabs + slab) * kSlabCols);
      }
      sync_threads(1 + kOfKeys, kWarpgroupThreads);
      if (leads) semaphore.release();
    }

    const Parameters& call_;
    Shared& shared_;
    const int warp_;  // within the warpgroup
    PipelineState queries_at_;
    Strip<kDim> gradient_;
  };

  TW_DEVICE static void consume(const Parameters& call, Shared& shared, int warp) {
    warp < 4 ? Consumer<false>(call, shared, warp).run() : Consumer<true>(call, shared, warp - 4).run();
  }
};

}  // namespace

void launch_grad_keys_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  with_type_and_extras(problem.layout, [&]<class T, bool kExtras>() {
    with_constant<192, 256>(plan.dims.keys, [&]<int kDim>() {
      launch_backward_kernel<GradKeysKernel<T, kDim, kExtras>>(
          {{problem, plan, workspace}, problem.grad_k, problem.grad_v}, gpu);
    });
  });
}

}  // namespace tilewright::attention
