// The backward pass on Hopper, for heads of up to 128 features, and MLA's.
//
// Tile: 128 keys by 64 or 128 queries. K and V stay in shared memory, and dK and dV in registers.
// Warps: one claims items and loads the query blocks, one loads K and V, and two writers send results off by TMA. Two
// consumer warpgroups take 64 keys each. For each query block they form S^T and dS^T, add to dK and dV, and exchange dS
// so that each can form half of a partial dQ.
// Pipelines: two stages of Q and dO, one of K and V, and an outgoing stage for each writer, or with MLA one for both.
// Order: a semaphore for each query block admits the partial dQs in the order that schedule.h fixes.
#include "kernels/attention/backward_sm90.cuh"

namespace tilewright::attention {
namespace {

// Once every warp has done this, what they stored is there for the tensor cores and TMA.
TW_DEVICE void publish(Barrier& stored) {
  fence_for_async_readers();
  __syncwarp();
  if (arrives_for_warp()) stored.arrive();
}

template <class T, int kDim, int kValueDim, bool kCapped, bool kExtras>
struct BackwardKernel {
  using Inputs = BackwardInputs<kDim, kValueDim, kExtras>;
  using StripMask = typename Inputs::StripMask;
  static constexpr int kQueries = Inputs::kQueries, kKeys = Inputs::kKeys, kSlabs = ceil_div(kDim, kSlabCols);
  static constexpr int kValueSlabs = ceil_div(kValueDim, kSlabCols), kWriters = Inputs::kWriters;
  static constexpr bool kCrowded = Inputs::kCrowded;

  struct Parameters : Inputs::Call {
    HeadsMap<kKeys> grad_k, grad_v;
  };

  // A result on its way out.
  union Outgoing {
    float accumulator[larger(kSlabs, 2)][kGroupRows][kSlabCols];  // a warpgroup's each, and a third that they share
    SharedTile<kKeys, kDim> grad_k;
    SharedTile<kKeys, kValueDim> grad_v;
  };

  struct Outbox {
    SharedTile<kKeys, kQueries> grad_scores[kCrowded ? 1 : Inputs::kStages];
    Outgoing stages[kCrowded ? 1 : kWriters];

    TW_DEVICE Outgoing& outgoing(int stage) { return stages[kCrowded ? 0 : stage]; }
  };

  struct Shared : Inputs::Tiles, Outbox, Inputs::Signals {
    Barrier grad_scores_stored[Inputs::kStages];
    Pipeline<kWriters> outgoing_pipeline;

    TW_DEVICE void initialise() {
      for (Barrier& stored : grad_scores_stored) stored.init(kConsumerWarps * kWarpArrivals);
      Inputs::Signals::initialise();
      outgoing_pipeline.initialise(1, kConsumerWarps * kWarpArrivals);
    }
  };

  // Follows every result, and sends off those that come through its own stage.
  class Writer {
   public:
    TW_DEVICE Writer(const Parameters& call, Shared& shared, int stage) : call_(call), shared_(shared), stage_(stage) {}

    TW_DEVICE void run() {
      PipelineState in_queue;
      for (const Item* item; !(item = &shared_.queue.peek(in_queue))->is_end();
           shared_.queue.template pop<false>(in_queue)) {
        Inputs::for_each_step(call_, *item, [&](int block, int head) {
          if (!takes_next()) return;
          add_in_order(call_.workspace.dq_accumulator, 0, kSlabs, kQueries,
                       call_.template dq_semaphore<kExtras>(*item, {kQueries, kKeys}, block, head));
        });
        // dV's slabs come first, and then dK's.
#pragma unroll 1
        for (int result = 0; result < (call_.plan.parts == 1 ? 2 : kValueSlabs + kSlabs); ++result) {
          if (!takes_next()) continue;
          if (call_.plan.parts == 1) {
            store_key_gradient(*item, result);
          } else {
            const int slab = result < kValueSlabs ? result : result - kValueSlabs + kSlabs;
            add_in_order(call_.workspace.dkv_accumulator, slab, 1, kKeys,
                         call_.dkv_semaphore(*item, {kQueries, kKeys}, slab));
          }
        }
      }
    }

   private:
    TW_DEVICE bool takes_next() { return results_++ % kWriters == stage_; }

    TW_DEVICE const Outgoing& receive() {
      shared_.outgoing_pipeline.full[stage_].wait((results_ - 1) / kWriters % 2);
      return shared_.outgoing(stage_);
    }

    TW_DEVICE void release() {
      wait_for_tma_stores<0>();
      for (int arrival = 0; arrival < kWarpArrivals; ++arrival) shared_.outgoing_pipeline.empty[stage_].arrive();
    }

    // The stage holds slabs of 64 rows, or one of 128.
    TW_DEVICE void add_in_order(const GlobalAccumulator& accumulator, int first_slab, int slabs, int rows,
                                const Semaphore& semaphore) {
      float* const destination =
          RowOrder::row(accumulator, first_slab,
                        accumulator.row_index(semaphore.rows.batch, semaphore.rows.first, semaphore.rows.head));
      const int bytes = smaller(semaphore.rows.count, rows) * kSlabCols * sizeof(float);
      const bool first = semaphore.first();
      if (semaphore.counter && !first) {
        semaphore.acquire();
        fence_for_global_copies();
      }
      const Outgoing& outgoing = receive();
      for (int slab = 0; slab < slabs; ++slab) {
        float* const to = destination + slab * accumulator.slab_stride;
        first ? store_bytes(to, outgoing.accumulator[slab], bytes) : add_floats(to, outgoing.accumulator[slab], bytes);
      }
      release();
      if (!semaphore.counter) return;
      wait_for_stored_bytes();
      fence_for_global_copies();
      semaphore.release();
    }

    TW_DEVICE void store_key_gradient(const Item& item, bool of_keys) {
      const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
      const Outgoing& outgoing = receive();
      of_keys ? call_.grad_k.store(outgoing.grad_k, 0, rows) : call_.grad_v.store(outgoing.grad_v, 0, rows);
      release();
    }

    const Parameters& call_;
    Shared& shared_;
    const int stage_;
    uint32_t results_ = 0;
  };

  class Consumer {
   public:
    TW_DEVICE Consumer(const Parameters& call, Shared& shared, int warp)
        : call_(call), shared_(shared), group_(warp / 4), warp_row_(warp * kFragment) {}

    TW_DEVICE void run() {
      PipelineState in_queue, keys_at;
      while (true) {
        const Item& item = shared_.queue.peek(in_queue);
        if (same_in_warp(item.head) < 0) return;
#pragma unroll
        for (int index = 0; index < kDim / 2; ++index) grad_k_[index] = grad_v_[index % (kValueDim / 2)] = 0;
        if (const int partners = same_in_warp(item.partners); partners > 0) {
          shared_.key_pipeline.wait_full(keys_at);
          const int query_begin = same_in_warp(item.sequence.query_begin);
          Inputs::walk(call_, item, partners, warp_row_, [&](const StripMask& mask, int query, int key) {
            if constexpr (kCrowded) {
              take_crowded_step(mask, query, key, query_begin);
            } else {
              take_step(mask, query, key, query_begin);
            }
          });
          shared_.key_pipeline.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        if (call_.plan.parts == 1) {
          send_key_gradient(grad_v_, &Outgoing::grad_v);
          scale_all(grad_k_, call_.scale);
          send_key_gradient(grad_k_, &Outgoing::grad_k);
        } else {
          send_slabs<kValueDim>(grad_v_, item.sequence.key_begin);
          send_slabs<kDim>(grad_k_, item.sequence.key_begin);
        }
        shared_.queue.pop(in_queue);
      }
    }

   private:
    // `query` and `key` are where this warp's scores start in their sequence.
    TW_DEVICE void take_step(const StripMask& mask, int query, int key, int query_begin) {
      const int stage = queries_at_.stage;
      float weights[kQueries / 2], grad_scores[kQueries / 2];
      shared_.query_pipeline.wait_full(queries_at_);
      start_gemm_nt<T>(weights, shared_.k, group_ * kGroupRows, shared_.q[stage]);
      start_gemm_nt<T>(grad_scores, shared_.v, group_ * kGroupRows, shared_.grad_out[stage]);

      const auto weigh = [&] {
        restore_weights(weights, shared_.log2_totals[stage], call_.scoring.outer, mask, query, key);
      };
      // The weights are formed beside the second GEMM, unless the cap's slopes would need registers until then.
      if constexpr (!kCapped) {
        wgmma_wait<1>();
        pin_registers<kQueries / 2>(weights);
        weigh();
        pin_registers<kQueries / 2>(weights);
      }
      wgmma_wait<0>();
      pin_registers<kQueries / 2>(grad_scores);
      subtract_deltas(grad_scores, shared_.deltas[stage]);
      if constexpr (kCapped) {
        pin_registers<kQueries / 2>(weights);
        cap_with_slopes(weights, grad_scores, call_.scoring);
        weigh();
      }
      multiply_each(grad_scores, weights);
      uint32_t rounded_weights[kQueries / kFragment][4], rounded_grads[kQueries / kFragment][4];
      round_to_fragments<T>(grad_scores, rounded_grads);
      round_to_fragments<T>(weights, rounded_weights);
      // The other warpgroup has stored the step before, and so has read this buffer for the one before that.
      shared_.grad_scores[stage].store(rounded_grads, warp_row_);
      publish(shared_.grad_scores_stored[stage]);

      // dV's GEMM covers the wait for the other half of dS, and dK's the sending of dQ.
      float dq_accumulator[kSlabCols / 2];
      start_gemm_nn<T>(grad_v_, rounded_weights, shared_.grad_out[stage]);
      shared_.grad_scores_stored[stage].wait(queries_at_.phase);
      // A warpgroup takes one of two slabs, or half the rows of the only one.
      start_gemm_tn<T, kKeys>(dq_accumulator,
                              shared_.grad_scores[stage].template operand<true>(0, kSlabs == 1 ? group_ : 0),
                              shared_.k.template operand<true>(0, kSlabs == 1 ? 0 : group_));
      start_gemm_nn<T>(grad_k_, rounded_grads, shared_.q[stage]);
      wgmma_wait<1>();
      pin_registers<kSlabCols / 2>(dq_accumulator);
      send_accumulator<kSlabCols>(dq_accumulator, query_begin);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(grad_k_);
      pin_registers<kValueDim / 2>(grad_v_);
      shared_.query_pipeline.arrive_empty(queries_at_);
      queries_at_.advance(Inputs::kStages);
    }

    // Beside dK and dV, the registers hold one GEMM's result and the rounded weights. So the warpgroups fall one GEMM
    // apart, and each computes during the other's.
    TW_DEVICE void take_crowded_step(const StripMask& mask, int query, int key, int query_begin) {
      const int stage = queries_at_.stage;
      Strip<kQueries> values;
      Rounded weights[kQueries / kFragment], grad_scores[kQueries / kFragment];
      shared_.query_pipeline.wait_full(queries_at_);
      start_gemm_nt<T>(values, shared_.k, group_ * kGroupRows, shared_.q[stage]);
      wgmma_wait<0>();
      pin_registers<kQueries / 2>(values);
      restore_weights(values, shared_.log2_totals[stage], call_.scoring.outer, mask, query, key);
      round_to_fragments<T>(values, weights);
#pragma unroll
      for (Rounded& fragment : weights) pin_registers<4>(fragment);

      start_gemm_nt<T>(values, shared_.v, group_ * kGroupRows, shared_.grad_out[stage]);
      start_gemm_nn<T>(grad_v_, weights, shared_.grad_out[stage]);
      wgmma_wait<1>();
      pin_registers<kQueries / 2>(values);
      subtract_deltas(values, shared_.deltas[stage]);
#pragma unroll
      for (int index = 0; index < kQueries / 2; ++index)
        values[index] *= widen<kDTypeOf<T>>(weights[index / 8][index / 2 % 4] >> index % 2 * 16);
      round_to_fragments<T>(values, grad_scores);
      // Once the last result is whole, both warpgroups have read the last dS.
      shared_.outgoing_pipeline.full[last_result().stage].wait(last_result().phase);
      shared_.grad_scores[0].store(grad_scores, warp_row_);
      publish(shared_.grad_scores_stored[stage]);
      start_gemm_nn<T>(grad_k_, grad_scores, shared_.q[stage]);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(grad_k_);
      pin_registers<kValueDim / 2>(grad_v_);
      shared_.query_pipeline.arrive_empty(queries_at_);

      // A warpgroup takes one slab, and half of the third.
      Strip<kDim / 2> dq_accumulator;
      const SharedOperand<true> keys(shared_address(shared_.k.tma_tiles[group_]),
                                     (2 - group_) * shared_.k.kTmaTileBytes + group_ * kSlabCols);
      shared_.grad_scores_stored[stage].wait(queries_at_.phase);
      start_gemm_tn<T, kKeys>(dq_accumulator, shared_.grad_scores[0].template operand<true>(), keys);
      queries_at_.advance(Inputs::kStages);
      wgmma_wait<0>();
      pin_registers<kDim / 4>(dq_accumulator);
      send_accumulator<kDim / 2>(dq_accumulator, query_begin);
    }

    // Before the first result, its barriers are open.
    TW_DEVICE PipelineState last_result() const {
      return {outgoing_at_.stage ^ 1, outgoing_at_.phase ^ outgoing_at_.stage ^ 1};
    }

    TW_DEVICE Outgoing& begin_result() {
      if constexpr (kCrowded) {
        shared_.outgoing_pipeline.empty[last_result().stage].wait(last_result().phase);
      } else {
        shared_.outgoing_pipeline.wait_empty(outgoing_at_);
      }
      return shared_.outgoing(outgoing_at_.stage);
    }

    TW_DEVICE void end_result() {
      publish(shared_.outgoing_pipeline.full[outgoing_at_.stage]);
      outgoing_at_.advance(kWriters);
    }

    // 64 rows of a sequence that starts at `first_row` of its tensor. Columns past a slab's go to the third.
    template <int kCols>
    TW_DEVICE void send_accumulator(const float* accumulator, int first_row) {
      const int lane = threadIdx.x % 32, row = warp_row_ + lane / 4;
      const uint32_t first = shared_address(&begin_result()) + row * kSlabCols * sizeof(float) +
                             RowOrder::stored_run(first_row + row, 0) * 32 + lane % 4 * 8;
      const uint32_t to_third = (2 - group_) * sizeof(Outgoing::accumulator[0]) + group_ * 128;
#pragma unroll
      for (int pair = 0; pair < kCols / 4; ++pair) {
        const int run = pair / 2, half = pair % 2;
        store_shared(
            (first ^ run % 4 * 32) + (run < 8 ? run / 4 * 128 : to_third) + half * 8 * kSlabCols * sizeof(float),
            accumulator[2 * pair], accumulator[2 * pair + 1]);
      }
      end_result();
    }

    // What a narrow last slab leaves in the stage goes to columns that nothing reads.
    template <int kCols>
    TW_DEVICE void send_slabs(const float* accumulator, int first_row) {
      send_accumulator<smaller(kCols, kSlabCols)>(accumulator, first_row);
      if constexpr (kCols > kSlabCols) send_slabs<kCols - kSlabCols>(accumulator + kSlabCols / 2, first_row);
    }

    template <int kCols>
    TW_DEVICE void send_key_gradient(const Strip<kCols>& accumulator, SharedTile<kKeys, kCols> Outgoing::* tile) {
      Rounded rounded[kCols / kFragment];
      round_to_fragments<T>(accumulator, rounded);
      (begin_result().*tile).store(rounded, warp_row_);
      end_result();
    }

    const Parameters& call_;
    Shared& shared_;
    const int group_;
    const int warp_row_;
    PipelineState queries_at_, outgoing_at_;
    float grad_k_[kDim / 2], grad_v_[kValueDim / 2];
  };

  TW_DEVICE static void consume(const Parameters& call, Shared& shared, int warp) {
    Consumer(call, shared, warp).run();
  }
};

}  // namespace

void launch_backward_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  const Layout& layout = problem.layout;
  with_type_and_extras(layout, [&]<class T, bool kExtras>() {
    const auto launch_with = [&]<int kDim, int kValueDim, bool kCapped>() {
      launch_backward_kernel<BackwardKernel<T, kDim, kValueDim, kCapped, kExtras>>(
          {{problem, plan, workspace},
           {problem.grad_k, layout.dtype, layout.dim},
           {problem.grad_v, layout.dtype, layout.value_dim}},
          gpu);
    };
    if (plan.dims == kMlaDims) return launch_with.template operator()<kMlaDims.keys, kMlaDims.values, false>();
    if constexpr (!kExtras) {
      if (plan.dims.keys == 96) return launch_with.template operator()<96, 96, false>();
    }
    with_constant<64, 128>(plan.dims.keys, [&]<int kDim>() {
      with_constant<false, true>(problem.softcap > 0,
                                 [&]<bool kCapped>() { launch_with.template operator()<kDim, kDim, kCapped>(); });
    });
  });
}

}  // namespace tilewright::attention
