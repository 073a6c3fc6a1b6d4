// The backward pass on Hopper for heads of up to 128 features. A block keeps one key block's K and V in shared memory,
// and its dK and dV in the registers of two warpgroups, 64 keys each. For each query block they form the transposed
// scores and their gradient, add to dK and dV, and exchange dS so that each can form half of a partial dQ.
//
// Results leave through shared memory. Two warps take turns to send them off.
#include "kernels/attention/backward_sm90.cuh"

namespace tilewright::attention {
namespace {

template <class T, int kDim, bool kCapped>
struct BackwardKernel {
  using Inputs = BackwardInputs<kDim>;
  static constexpr int kQueries = Inputs::kQueries, kKeys = Inputs::kKeys, kSlabs = kDim / kSlabCols;

  struct Parameters : Inputs::Call {
    HeadsMap<kKeys> grad_k, grad_v;
  };

  // A result on its way out.
  union Outgoing {
    float sums[2][kGroupRows][kSlabCols];  // a warpgroup's each
    SharedTile<kKeys, kDim> key_gradient;
  };

  struct Outbox {
    Outgoing outgoing[kTicketWarps];
  };

  struct Shared : Inputs::Tiles, Outbox, Inputs::Signals {
    RingBarriers<kTicketWarps> outgoing_ring;

    TW_DEVICE void initialise() {
      Inputs::Signals::initialise(kConsumerWarps);
      outgoing_ring.initialise(1, kConsumerWarps * kWarpArrivals);
    }
  };

  // Follows every result, and sends off those that come through its own stage.
  class Writer {
   public:
    TW_DEVICE Writer(const Parameters& call, Shared& shared, int stage) : call_(call), shared_(shared), stage_(stage) {}

    TW_DEVICE void run() {
      RingPosition in_queue;
      for (const Item* item; !(item = &shared_.queue.peek(in_queue))->is_end();
           shared_.queue.template pop<false>(in_queue)) {
        Inputs::for_each_step(call_, *item, [&](int block, int head) {
          if (!takes_next()) return;
          add_in_turn(call_.workspace.query_sums, 0, kSlabs, call_.query_turn(*item, {kQueries, kKeys}, block, head));
        });
        // dV's slabs come first, and then dK's.
#pragma unroll 1
        for (int result = 0; result < (call_.plan.parts == 1 ? 2 : 2 * kSlabs); ++result) {
          if (!takes_next()) continue;
          if (call_.plan.parts == 1) {
            store_key_gradient(*item, result);
          } else {
            add_in_turn(call_.workspace.key_sums, result, 1, call_.key_turn(*item, {kQueries, kKeys}, result));
          }
        }
      }
    }

   private:
    TW_DEVICE bool takes_next() { return results_++ % kTicketWarps == stage_; }

    TW_DEVICE const Outgoing& receive() {
      shared_.outgoing_ring.full[stage_].wait((results_ - 1) / kTicketWarps % 2);
      return shared_.outgoing[stage_];
    }

    TW_DEVICE void release() {
      wait_for_box_stores<0>();
      for (int arrival = 0; arrival < kWarpArrivals; ++arrival) shared_.outgoing_ring.empty[stage_].arrive();
    }

    // The stage holds two slabs of 64 rows, or one of 128.
    TW_DEVICE void add_in_turn(const Sums& sums, int first_slab, int slabs, const Turn& turn) {
      float* const destination =
          RowOrder::row(sums, first_slab, sums.row_index(turn.rows.batch, turn.rows.first, turn.rows.head));
      const int bytes = smaller(turn.rows.count, 2 * kGroupRows / slabs) * kSlabCols * sizeof(float);
      const bool first = turn.first();
      if (turn.counter && !first) {
        turn.await();
        fence_for_global_copies();
      }
      const Outgoing& outgoing = receive();
      for (int slab = 0; slab < slabs; ++slab) {
        float* const to = destination + slab * sums.slab_stride;
        first ? store_bytes(to, outgoing.sums[slab], bytes) : add_floats(to, outgoing.sums[slab], bytes);
      }
      release();
      if (!turn.counter) return;
      wait_for_stored_bytes();
      fence_for_global_copies();
      turn.pass_on();
    }

    TW_DEVICE void store_key_gradient(const Item& item, bool of_keys) {
      const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
      (of_keys ? call_.grad_k : call_.grad_v).store(receive().key_gradient, 0, rows);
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
      RingPosition in_queue, keys_at;
      while (true) {
        const Item& item = shared_.queue.peek(in_queue);
        if (same_in_warp(item.head) < 0) return;
#pragma unroll
        for (int index = 0; index < kDim / 2; ++index) grad_k_[index] = grad_v_[index] = 0;
        if (const int partners = same_in_warp(item.partners); partners > 0) {
          shared_.key_ring.wait_full(keys_at);
          const int query_begin = same_in_warp(item.sequence.query_begin);
          Inputs::walk(call_, item, partners, warp_row_,
                       [&](const Mask& mask, int query, int key, bool) { take_step(mask, query, key, query_begin); });
          shared_.key_ring.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        if (call_.plan.parts == 1) {
          send_key_gradient(grad_v_);
          scale_all(grad_k_, call_.scale);
          send_key_gradient(grad_k_);
        } else {
#pragma unroll
          for (int slab = 0; slab < 2 * kSlabs; ++slab) {
            send_sums((slab < kSlabs ? grad_v_ : grad_k_) + slab % kSlabs * kSlabCols / 2, item.sequence.key_begin);
          }
        }
        shared_.queue.pop(in_queue);
      }
    }

   private:
    // `query` and `key` are where this warp's scores start in their sequence.
    TW_DEVICE void take_step(const Mask& mask, int query, int key, int query_begin) {
      const int stage = queries_at_.stage;
      float weights[kQueries / 2], grad_scores[kQueries / 2];
      shared_.query_ring.wait_full(queries_at_);
      start_row_products<T>(weights, shared_.k, group_ * kGroupRows, shared_.q[stage]);
      start_row_products<T>(grad_scores, shared_.v, group_ * kGroupRows, shared_.grad_out[stage]);

      const auto weigh = [&] {
        restore_weights(weights, shared_.log2_totals[stage], call_.scoring.outer, mask, query, key);
      };
      // The weights are formed beside the second product, unless the cap's slopes would need registers until then.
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

      // dV's product covers the wait for the other half of dS, and dK's the sending of dQ.
      float query_sums[kSlabCols / 2];
      start_weighted_sums<T>(grad_v_, rounded_weights, shared_.grad_out[stage]);
      shared_.grad_scores_stored[stage].wait(queries_at_.phase);
      // A warpgroup takes one of two slabs, or half the rows of the only one.
      Inputs::template start_query_sums<T>(query_sums, shared_, stage, kSlabs == 1 ? group_ : 0,
                                           kSlabs == 1 ? 0 : group_);
      start_weighted_sums<T>(grad_k_, rounded_grads, shared_.q[stage]);
      wgmma_wait<1>();
      pin_registers<kSlabCols / 2>(query_sums);
      send_sums(query_sums, query_begin);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(grad_k_);
      pin_registers<kDim / 2>(grad_v_);
      shared_.query_ring.arrive_empty(queries_at_);
      queries_at_.advance(Inputs::kStages);
    }

    // 64 x 64 sums, of a sequence that starts at `first_row` of its tensor.
    TW_DEVICE void send_sums(const float* sums, int first_row) {
      const int lane = threadIdx.x % 32, row = warp_row_ + lane / 4;
      const uint32_t first = shared_address(&shared_.outgoing[outgoing_at_.stage]) + row * kSlabCols * sizeof(float) +
                             RowOrder::stored_run(first_row + row, 0) * 32 + lane % 4 * 8;
      shared_.outgoing_ring.wait_empty(outgoing_at_);
#pragma unroll
      for (int pair = 0; pair < kSlabCols / 4; ++pair) {
        const int run = pair / 2, half = pair % 2;
        store_shared((first ^ run % 4 * 32) + run / 4 * 128 + half * 8 * kSlabCols * sizeof(float), sums[2 * pair],
                     sums[2 * pair + 1]);
      }
      publish(shared_.outgoing_ring.full[outgoing_at_.stage]);
      outgoing_at_.advance(kTicketWarps);
    }

    TW_DEVICE void send_key_gradient(const float (&sums)[kDim / 2]) {
      uint32_t rounded[kDim / kFragment][4];
      round_to_fragments<T>(sums, rounded);
      shared_.outgoing_ring.wait_empty(outgoing_at_);
      shared_.outgoing[outgoing_at_.stage].key_gradient.store(rounded, warp_row_);
      publish(shared_.outgoing_ring.full[outgoing_at_.stage]);
      outgoing_at_.advance(kTicketWarps);
    }

    const Parameters& call_;
    Shared& shared_;
    const int group_;
    const int warp_row_;
    RingPosition queries_at_, outgoing_at_;
    float grad_k_[kDim / 2], grad_v_[kDim / 2];
  };

  TW_DEVICE static void take_turns(const Parameters& call, Shared& shared, int stage) {
    Writer(call, shared, stage).run();
  }
  TW_DEVICE static void consume(const Parameters& call, Shared& shared, int warp) {
    Consumer(call, shared, warp).run();
  }
};

}  // namespace

void launch_backward_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  with_half_type(problem.layout.dtype, [&]<class T>() {
    with_constant<64, 128>(plan.dim, [&]<int kDim>() {
      with_constant<false, true>(problem.softcap > 0, [&]<bool kCapped>() {
        launch_backward_kernel<BackwardKernel<T, kDim, kCapped>>(
            {{problem, plan, workspace}, {problem.grad_k, problem.layout}, {problem.grad_v, problem.layout}}, gpu);
      });
    });
  });
}

}  // namespace tilewright::attention
