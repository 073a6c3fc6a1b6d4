// The backward pass on Hopper for heads of more than 128 features. Either dK or dV of 64 keys fills a warpgroup's
// registers, so the two warpgroups share the keys and split the work: one forms the weights and dV, and hands the
// weights to the other, which forms dS and dK. Each forms half of the partial dQ.
//
// Shared memory has no room for results, so the warpgroups add them to the sums themselves. Two other warps fetch the
// turns, and pass them on.
#include "kernels/attention/backward_sm90.cuh"
#include "kernels/attention/strips.cuh"

namespace tilewright::attention {
namespace {

constexpr int kDim = 256, kSlabs = kDim / kSlabCols;

template <class T>
struct WideKernel {
  using Inputs = BackwardInputs<kDim>;
  static constexpr int kQueries = Inputs::kQueries, kKeys = Inputs::kKeys;

  struct Parameters : Inputs::Call {
    Heads grad_k, grad_v;
  };

  // A step's weights times the cap's slopes, each for the same thread of the other warpgroup.
  struct Handover {
    Vector<float> factors[kQueries / 8][kWarpgroupThreads];
  };

  struct Shared : Inputs::Tiles, Handover, Inputs::Signals {
    Turn turns[kTicketWarps];
    RingBarriers<kTicketWarps> turn_ring;

    TW_DEVICE void initialise() {
      Inputs::Signals::initialise(kConsumerWarps / 2);
      turn_ring.initialise(kConsumerWarps);
    }
  };

  TW_DEVICE static void take_turns(const Parameters& call, Shared& shared, int stage) {
    RingPosition in_queue;
    uint32_t count = 0;
    const auto serve = [&](auto&& make_turn) {
      if (count++ % kTicketWarps != stage) return;
      const Turn turn = shared.turns[stage] = make_turn();
      turn.await();
      shared.turn_ring.full[stage].arrive();
      shared.turn_ring.empty[stage].wait((count - 1) / kTicketWarps % 2);
      turn.pass_on();
    };
    for (const Item* item; !(item = &shared.queue.peek(in_queue))->is_end();
         shared.queue.template pop<false>(in_queue)) {
      Inputs::for_each_step(call, *item, [&](int block, int head) {
        serve([&] { return call.query_turn(*item, {kQueries, kKeys}, block, head); });
      });
      if (call.plan.parts > 1) serve([&] { return call.key_turn(*item, {kQueries, kKeys}); });
    }
  }

  template <bool kOfKeys>
  class Consumer {
   public:
    TW_DEVICE Consumer(const Parameters& call, Shared& shared, int warp) : call_(call), shared_(shared), warp_(warp) {}

    TW_DEVICE void run() {
      RingPosition in_queue, keys_at;
      while (true) {
        const Item& item = shared_.queue.peek(in_queue);
        if (same_in_warp(item.head) < 0) return;
#pragma unroll
        for (float& sum : gradient_) sum = 0;
        if (const int partners = same_in_warp(item.partners); partners > 0) {
          shared_.key_ring.wait_full(keys_at);
          start_scores();
          finish_scores();
          Inputs::walk(call_, item, partners, warp_ * kFragment,
                       [&](const Mask& mask, int query, int key, bool last) { take_step(mask, query, key, last); });
          shared_.key_ring.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        send_gradient(item);
        shared_.queue.pop(in_queue);
      }
    }

   private:
    // The transposed scores, or for dK their gradient before the softmax's.
    TW_DEVICE void start_scores() {
      shared_.query_ring.wait_full(queries_at_);
      const auto& queries = (kOfKeys ? shared_.grad_out : shared_.q)[queries_at_.stage];
      start_row_products<T>(scores_, kOfKeys ? shared_.v : shared_.k, 0, queries);
    }

    TW_DEVICE void finish_scores() {
      wgmma_wait<0>();
      pin_registers<kQueries / 2>(scores_);
    }

    // One slab of dQ leaves during dK's product, and the other during the next step's scores.
    TW_DEVICE void take_step(const Mask& mask, int query, int key, bool last) {
      const int stage = queries_at_.stage;
      Rounded rounded[kQueries / kFragment];
      if constexpr (kOfKeys) {
        subtract_deltas(scores_, shared_.deltas[stage]);
        multiply_by_handover(scores_);
        round_to_fragments<T>(scores_, rounded);
        // Every warp has stored or handed over the step before, and so has read this buffer for the one before that.
        shared_.grad_scores[stage].store(rounded, warp_ * kFragment);
        publish(shared_.grad_scores_stored[stage]);
        shared_.grad_scores_stored[stage].wait(queries_at_.phase);
        start_query_sums(0);
        start_key_sums();
        wgmma_wait<1>();
      } else {
        weigh_and_hand_over(scores_, mask, query, key);
        round_to_fragments<T>(scores_, rounded);
        start_weighted_sums<T>(gradient_, rounded, shared_.grad_out[stage]);
        shared_.grad_scores_stored[stage].wait(queries_at_.phase);
        start_query_sums(0);
        wgmma_wait<0>();
        __syncwarp();  // every lane has read its totals
        shared_.query_ring.arrive_empty(queries_at_);
      }
      shared_.turn_ring.wait_full(turn_at_);
      add_query_sums(0);
      start_query_sums(1);
      wgmma_wait<1>();
      pin_registers<kDim / 2>(gradient_);
      if (kOfKeys) shared_.query_ring.arrive_empty(queries_at_);
      queries_at_.advance(Inputs::kStages);
      if (last) {
        wgmma_wait<0>();
        add_query_sums(1);
#pragma unroll
        for (float& score : scores_) score = 0;  // or the compiler would keep the old ones in registers until here
      } else {
        start_scores();
        wgmma_wait<1>();
        add_query_sums(1);
        finish_scores();
      }
    }

    TW_DEVICE void weigh_and_hand_over(Strip<kQueries>& scores, const Mask& mask, int query, int key) {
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
        hand_over(factors);
      } else {
        weigh();
        hand_over(scores);
      }
    }

    // The other warp has read the step before, for this one has seen its dS.
    TW_DEVICE void hand_over(const Strip<kQueries>& factors) {
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const float* const four = factors + 4 * run;
        shared_.factors[run][threadIdx.x % kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
      }
      arrive_at_threads(1 + warp_, 64);
    }

    TW_DEVICE void multiply_by_handover(Strip<kQueries>& grads) {
      sync_threads(1 + warp_, 64);
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const Vector<float> factors = shared_.factors[run][threadIdx.x % kWarpgroupThreads];
#pragma unroll
        for (int index = 0; index < 4; ++index) grads[4 * run + index] *= factors.values[index];
      }
    }

    // From dS in shared memory, which frees its registers.
    TW_DEVICE void start_key_sums() {
      const auto grad_scores = shared_.grad_scores[queries_at_.stage].template operand<false>();
      const auto queries = shared_.q[queries_at_.stage].template operand<true>();
      pin_registers<kDim / 2>(gradient_);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kQueries / kFragment; ++step)
        wgmma<T, kDim>(gradient_, grad_scores, queries, step, true);
      wgmma_commit();
    }

    // Alternate slabs are each warpgroup's, so that heads short of 256 features spare both some additions.
    TW_DEVICE static int own_slab(int index) { return 2 * index + kOfKeys; }

    TW_DEVICE void start_query_sums(int index) {
      Inputs::template start_query_sums<T>(query_sums_, shared_, queries_at_.stage, 0, own_slab(index));
    }

    TW_DEVICE void add_slab(const float* values, const Sums& sums, int first_slab, int slab) {
      const Turn turn = shared_.turns[turn_at_.stage];
      if (slab * kSlabCols < call_.layout.dim)
        add_strip<kSlabCols>(values, sums, turn, warp_ * kFragment, (first_slab + slab) * kSlabCols);
    }

    TW_DEVICE void add_query_sums(int index) {
      pin_registers<kSlabCols / 2>(query_sums_);
      add_slab(query_sums_, call_.workspace.query_sums, 0, own_slab(index));
      if (index == 1) end_turn();
    }

    TW_DEVICE void end_turn() {
      __syncwarp();
      shared_.turn_ring.arrive_empty(turn_at_);
      turn_at_.advance(kTicketWarps);
    }

    TW_DEVICE void send_gradient(const Item& item) {
      if (call_.plan.parts == 1) {
        if (kOfKeys) scale_all(gradient_, call_.scale);
        const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
        store_strip<T>(gradient_, kOfKeys ? call_.grad_k : call_.grad_v, rows, warp_ * kFragment, 0, call_.layout.dim);
      } else {
        shared_.turn_ring.wait_full(turn_at_);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          add_slab(gradient_ + slab * kSlabCols / 2, call_.workspace.key_sums, kOfKeys * kSlabs, slab);
        end_turn();
      }
    }

    const Parameters& call_;
    Shared& shared_;
    const int warp_;  // within the warpgroup
    RingPosition queries_at_, turn_at_;
    Strip<kDim> gradient_;
    Strip<kQueries> scores_;
    Strip<kSlabCols> query_sums_;
  };

  TW_DEVICE static void consume(const Parameters& call, Shared& shared, int warp) {
    warp < 4 ? Consumer<false>(call, shared, warp).run() : Consumer<true>(call, shared, warp - 4).run();
  }
};

}  // namespace

void launch_backward_wide_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace,
                               Gpu& gpu) {
  with_half_type(problem.layout.dtype, [&]<class T>() {
    launch_backward_kernel<WideKernel<T>>({{problem, plan, workspace}, problem.grad_k, problem.grad_v}, gpu);
  });
}

}  // namespace tilewright::attention
