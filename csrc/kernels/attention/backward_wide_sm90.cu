// The backward pass on Hopper, for heads of up to 256 features.
//
// Tile: 64 keys by 64 queries. Either dK or dV fills a warpgroup's registers.
// Warps: one claims items and loads the query blocks, one loads K and V, and two acquire and release the semaphores.
// One consumer warpgroup forms P and dV, and passes P to the other, which forms dS and dK. Each forms two slabs of a
// partial dQ, and adds them to global memory itself: shared memory has no room for results.
// Pipelines: two stages of Q and dO, and one of K and V.
// Order: a semaphore for each query block admits the partial dQs in the order that schedule.h fixes.
#include "kernels/attention/backward_sm90.cuh"
#include "kernels/attention/strips.cuh"

namespace tilewright::attention {
namespace {

template <class T, bool kExtras>
struct WideKernel {
  static constexpr int kDim = 256;
  using Inputs = BackwardInputs<kDim, kDim, kExtras>;
  using StripMask = typename Inputs::StripMask;
  static constexpr int kQueries = Inputs::kQueries, kKeys = Inputs::kKeys, kSlabs = kDim / kSlabCols;

  struct Parameters : Inputs::Call {
    Heads grad_k, grad_v;
  };

  // A step's weights times the cap's slopes, each for the same thread of the other warpgroup.
  struct Exchange {
    Vector<float> factors[kQueries / 8][kWarpgroupThreads];
  };

  struct Shared : Inputs::Tiles, Exchange, Inputs::Signals {
    Semaphore semaphores[kSemaphoreWarps];
    Pipeline<kSemaphoreWarps> semaphore_pipeline;

    TW_DEVICE void initialise() {
      Inputs::Signals::initialise(kConsumerWarps / 2);
      semaphore_pipeline.initialise(kConsumerWarps);
    }
  };

  TW_DEVICE static void serve_semaphores(const Parameters& call, Shared& shared, int stage) {
    PipelineState in_queue;
    uint32_t count = 0;
    const auto serve = [&](auto&& make_semaphore) {
      if (count++ % kSemaphoreWarps != stage) return;
      const Semaphore semaphore = shared.semaphores[stage] = make_semaphore();
      semaphore.acquire();
      shared.semaphore_pipeline.full[stage].arrive();
      shared.semaphore_pipeline.empty[stage].wait((count - 1) / kSemaphoreWarps % 2);
      semaphore.release();
    };
    for (const Item* item; !(item = &shared.queue.peek(in_queue))->is_end();
         shared.queue.template pop<false>(in_queue)) {
      Inputs::for_each_step(call, *item, [&](int block, int head) {
        serve([&] { return call.template dq_semaphore<kExtras>(*item, {kQueries, kKeys}, block, head); });
      });
      if (call.plan.parts > 1) serve([&] { return call.dkv_semaphore(*item, {kQueries, kKeys}); });
    }
  }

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
          start_scores();
          finish_scores();
          Inputs::walk(
              call_, item, partners, warp_ * kFragment,
              [&](const StripMask& mask, int query, int key, bool last) { take_step(mask, query, key, last); });
          shared_.key_pipeline.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        send_gradient(item);
        shared_.queue.pop(in_queue);
      }
    }

   private:
    // The transposed scores, or for dK their gradient before the softmax's.
    TW_DEVICE void start_scores() {
      shared_.query_pipeline.wait_full(queries_at_);
      if constexpr (kOfKeys) {
        start_gemm_nt<T>(scores_, shared_.v, 0, shared_.grad_out[queries_at_.stage]);
      } else {
        start_gemm_nt<T>(scores_, shared_.k, 0, shared_.q[queries_at_.stage]);
      }
    }

    TW_DEVICE void finish_scores() {
      wgmma_wait<0>();
      pin_registers<kQueries / 2>(scores_);
    }

    // One slab of dQ leaves during dK's GEMM, and the last during the next step's scores.
    TW_DEVICE void take_step(const StripMask& mask, int query, int key, bool last) {
      const int stage = queries_at_.stage;
      Rounded rounded[kQueries / kFragment];
      if constexpr (kOfKeys) {
        subtract_deltas(scores_, shared_.deltas[stage]);
        multiply_by_factors(scores_);
        round_to_fragments<T>(scores_, rounded);
        // Every warp has stored or passed on the step before, and so has read this buffer for the one before that.
        shared_.grad_scores[stage].store(rounded, warp_ * kFragment);
        publish(shared_.grad_scores_stored[stage]);
        shared_.grad_scores_stored[stage].wait(queries_at_.phase);
        start_dq(0);
        start_dk();
        wgmma_wait<1>();
      } else {
        weigh_and_send(scores_, mask, query, key);
        round_to_fragments<T>(scores_, rounded);
        start_gemm_nn<T>(gradient_, rounded, shared_.grad_out[stage]);
        shared_.grad_scores_stored[stage].wait(queries_at_.phase);
        start_dq(0);
        wgmma_wait<0>();
        __syncwarp();  // every lane has read its totals
        shared_.query_pipeline.arrive_empty(queries_at_);
      }
      shared_.semaphore_pipeline.wait_full(semaphore_at_);
      add_dq(0);
      start_dq(1);
      wgmma_wait<1>();
      pin_registers<kDim / 2>(gradient_);
      if (kOfKeys) shared_.query_pipeline.arrive_empty(queries_at_);
      queries_at_.advance(Inputs::kStages);
      if (last) {
        wgmma_wait<0>();
        add_dq(1);
#pragma unroll
        for (float& score : scores_) score = 0;  // or the compiler would keep the old ones in registers until here
      } else {
        start_scores();
        wgmma_wait<1>();
        add_dq(1);
        finish_scores();
      }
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

    // The other warp has read the step before, for this one has seen its dS.
    TW_DEVICE void send_factors(const Strip<kQueries>& factors) {
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const float* const four = factors + 4 * run;
        shared_.factors[run][threadIdx.x % kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
      }
      arrive_at_threads(1 + warp_, 64);
    }

    TW_DEVICE void multiply_by_factors(Strip<kQueries>& grads) {
      sync_threads(1 + warp_, 64);
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const Vector<float> factors = shared_.factors[run][threadIdx.x % kWarpgroupThreads];
#pragma unroll
        for (int index = 0; index < 4; ++index) grads[4 * run + index] *= factors.values[index];
      }
    }

    // From dS in shared memory, which frees its registers.
    TW_DEVICE void start_dk() {
      const auto grad_scores = shared_.grad_scores[queries_at_.stage].template operand<false>();
      const auto queries = shared_.q[queries_at_.stage].template operand<true>();
      pin_registers<kDim / 2>(gradient_);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kQueries / kFragment; ++step)
        wgmma<T, kDim>(gradient_, grad_scores, queries, step, true);
      wgmma_commit();
    }

    // They alternate, so that shorter heads spare both warpgroups some additions.
    TW_DEVICE static int own_slab(int index) { return 2 * index + kOfKeys; }

    TW_DEVICE void start_dq(int index) {
      start_gemm_tn<T, kKeys>(dq_accumulator_, shared_.grad_scores[queries_at_.stage].template operand<true>(),
                              shared_.k.template operand<true>(0, own_slab(index)));
    }

    TW_DEVICE void add_slab(const float* values, const GlobalAccumulator& accumulator, int first_slab, int slab,
                            int cols) {
      const Semaphore semaphore = shared_.semaphores[semaphore_at_.stage];
      if (slab * kSlabCols < cols)
        add_strip<kSlabCols>(values, accumulator, semaphore, warp_ * kFragment, (first_slab + slab) * kSlabCols);
    }

    TW_DEVICE void add_dq(int index) {
      pin_registers<kSlabCols / 2>(dq_accumulator_);
      add_slab(dq_accumulator_, call_.workspace.dq_accumulator, 0, own_slab(index), call_.layout.dim);
      if (index == 1) release_semaphore();
    }

    TW_DEVICE void release_semaphore() {
      __syncwarp();
      shared_.semaphore_pipeline.arrive_empty(semaphore_at_);
      semaphore_at_.advance(kSemaphoreWarps);
    }

    TW_DEVICE void send_gradient(const Item& item) {
      const int cols = kOfKeys ? call_.layout.dim : call_.layout.value_dim;
      if (call_.plan.parts == 1) {
        if (kOfKeys) scale_all(gradient_, call_.scale);
        const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
        store_strip<T>(gradient_, kOfKeys ? call_.grad_k : call_.grad_v, rows, warp_ * kFragment, 0, cols);
      } else {
        shared_.semaphore_pipeline.wait_full(semaphore_at_);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          add_slab(gradient_ + slab * kSlabCols / 2, call_.workspace.dkv_accumulator, kOfKeys * kSlabs, slab, cols);
        release_semaphore();
      }
    }

    const Parameters& call_;
    Shared& shared_;
    const int warp_;  // within the warpgroup
    PipelineState queries_at_, semaphore_at_;
    Strip<kDim> gradient_;
    Strip<kQueries> scores_;
    Strip<kSlabCols> dq_accumulator_;
  };

  TW_DEVICE static void consume(const Parameters& call, Shared& shared, int warp) {
    warp < 4 ? Consumer<false>(call, shared, warp).run() : Consumer<true>(call, shared, warp - 4).run();
  }
};

}  // namespace

void launch_backward_wide_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace,
                               Gpu& gpu) {
  with_type_and_extras(problem.layout, [&]<class T, bool kExtras>() {
    launch_backward_kernel<WideKernel<T, kExtras>>({{problem, plan, workspace}, problem.grad_k, problem.grad_v}, gpu);
  });
}

}  // namespace tilewright::attention
