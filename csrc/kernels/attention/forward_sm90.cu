// The forward pass on Hopper.
//
// Tile: 128 or 192 queries by 80 to 128 keys; see hopper_forward_tile.
// Warps: in the producer warpgroup one thread claims items, and one each loads Q, K and V by TMA. Each consumer
// warpgroup takes 64 queries. Three of them ping-pong.
// Pipelines: one each for Q, K and V. In a step a warpgroup starts Q K^T of one key block and P V of the block before,
// and runs the softmax beside them. The block before may be the last item's, so the tensor cores run on between items.
// Blocks that need no mask skip their maxima where they can, which changes no bit.
// Order: one warpgroup walks all of a query's key blocks, from first to last.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/query_items_sm90.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/strips.cuh"

namespace tilewright::attention {
namespace {

template <class T, int kDim, int kValueDim, bool kWithExtras, int kGroups = 2>
struct ForwardKernel {
  static constexpr bool kExtras = kWithExtras;
  static constexpr int kQueries = kGroups * kGroupRows, kKeys = hopper_forward_keys(kValueDim);
  static constexpr int kWarps = 4 * kGroups, kThreads = (kGroups + 1) * kWarpgroupThreads;
  // Beyond 128 features the output fills the registers, and K and V the shared memory. It leaves straight from
  // registers.
  static constexpr bool kWide = kDim > 128;
  // Otherwise two warpgroups have registers to spare for Q, and fall out of step on their own. Three must ping-pong.
  static constexpr bool kQueriesInRegisters = kGroups == 2 && !kWide, kPingPong = kGroups > 2;
  // The longest heads spend too little on the maxima to gain by skipping them.
  static constexpr bool kGuesses = kValueDim <= 128;
  static constexpr int kQueryStages = kDim == 64 ? 2 : 1;
  static constexpr int kKeyStages = kDim == 64 ? 4 : kWide ? 2 : 3, kValueStages = kDim == 64 ? 4 : 2;

  static constexpr int kSpanSlots = 2 * kQueryStages;  // an item reads its spans for longer than its Q

  struct Parameters {
    HeadsMap<kQueries> q;
    HeadsMap<kKeys> k, v;
    HeadsMap<kFragment> out;
    Layout layout;
    Schedule schedule;
    float* lse;
    Scoring scoring;
    const uint32_t* bounds_valid;
    uint32_t* claimed;
  };

  struct Shared {
    SharedTile<kQueries, kDim> q[kQueryStages + !kWide];  // and after the stages, the output
    SharedTile<kKeys, kDim> k[kKeyStages];
    SharedTile<kKeys, kValueDim> v[kValueStages];
    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kKeyStages> k_pipeline;
    Pipeline<kValueStages> v_pipeline;
    WorkQueue<Item> queue;
    Span spans[kSpanSlots][kExtras ? kQueries : 1];
  };

  TW_DEVICE static void send_items(const Parameters& call, Shared& shared) {
    const uint32_t items = !call.bounds_valid || *call.bounds_valid ? call.schedule.items : 0;
    send_query_items<kExtras>(call.layout, call.schedule, items, call.claimed, shared.queue);
  }

  // With extras the whole warp calls it, and also passes on each query's keys.
  TW_DEVICE static void load_queries(const Parameters& call, Shared& shared) {
    PipelineState in_queue, at;
    for (Item item; !(item = shared.queue.template receive<kExtras>(in_queue)).is_end(); at.advance(kQueryStages)) {
      Span spans[kQueries / 32];
      if constexpr (kExtras) {
        const RangeMask mask = call.layout.mask(item.sequence);
#pragma unroll
        for (int index = 0; index < kQueries / 32; ++index) {
          const int query = item.block * kQueries + 32 * index + threadIdx.x % 32;
          spans[index] = mask.keys_of({query, query + 1});
        }
      }
      if (!kExtras || cute::elect_one_sync()) {
        const HeadRows rows = query_rows(item.sequence, item.head, item.block * kQueries);
        call.q.load(shared.q[at.stage], rows, shared.q_pipeline.begin_loads(at, shared.q[0].kBytes));
      }
      if constexpr (kExtras) {
        __syncwarp();
        shared.q_pipeline.wait_empty(at);
#pragma unroll
        for (int index = 0; index < kQueries / 32; ++index)
          shared.spans[in_queue.stage % kSpanSlots][32 * index + threadIdx.x % 32] = spans[index];
        shared.q_pipeline.full[at.stage].arrive();
      }
    }
  }

  class Consumer {
   public:
    TW_DEVICE Consumer(const Parameters& call, Shared& shared, int warp)
        : call_(call), shared_(shared), group_(warp / 4), warp_row_(warp * kFragment) {}

    TW_DEVICE void run() {
      if (group_ == kGroups - 1) signal_next_warpgroup();
      while (begin_item()) {
        start_scores();
        signal_next_warpgroup();
        wgmma_wait<0>();
        weigh_scores(true);
        round_to_fragments<T>(scores_, weights_);
        finish_items();
        if (!kWide) break;
      }
      wait_for_tma_stores<0>();
    }

   private:
    // Goes on from item to item, unless Q stays in its only stage: then the output leaves while the next arrives.
    TW_DEVICE void finish_items() {
      while (true) {
        const bool accumulate = key_ < key_end_;
        if (accumulate) take_later_blocks();

        const HeadRows finished = rows_;
        const RunningSoftmax<T> finished_softmax = softmax_;
        if (kWide || !begin_item()) {
          start_pv(accumulate);
          finish_pv();
          if (finished.count > 0) store_output(finished, finished_softmax);
          return;
        }
        take_step(accumulate, true);
        // A branch, as in take_later_blocks. Polling a barrier that has already opened is one; waiting on it is not.
        while (!shared_.v_pipeline.full[v_at_.stage].test_wait(v_at_.phase)) continue;
        finish_pv();
        if (finished.count > 0) store_output(finished, finished_softmax);
        round_to_fragments<T>(scores_, weights_);
      }
    }

    TW_DEVICE const Span* spans() const { return shared_.spans[in_queue_.stage % kSpanSlots] + warp_row_; }

    TW_DEVICE bool begin_item() {
      const Item item = shared_.queue.template receive<true>(in_queue_);
      if (same_in_warp(item.head) < 0) return false;
      query_ = same_in_warp(item.block) * kQueries + warp_row_;
      queries_ = same_in_warp(item.sequence.queries);
      rows_ = {same_in_warp(item.sequence.batch), same_in_warp(item.head),
               same_in_warp(item.sequence.query_begin) + query_, queries_ - query_};
      keys_ = same_in_warp(item.sequence.keys);
      key_ = same_in_warp(item.first_partner) * kKeys;
      key_end_ = key_ + same_in_warp(item.partners) * kKeys;
      softmax_ = {};
      guess_end_ = 0;
      shared_.q_pipeline.wait_full(q_at_);
      if (kExtras) shown_keys_ = {same_in_warp(spans()[kFragment - 1].begin), same_in_warp(spans()[0].end)};
      if constexpr (kQueriesInRegisters) {
        shared_.q[kQueryStages > 1 ? q_at_.stage : 0].load(held_queries_.fragments[0], warp_row_);
#pragma unroll
        for (auto& fragment : held_queries_.fragments[0]) pin_registers<4>(fragment);
      }
      return true;
    }

    // Only a branch keeps the assembler from moving the wait for P V ahead of the softmax, and all four warps must
    // reach the same wait. So the loop's exit stands between the two.
    TW_DEVICE void take_later_blocks() {
#pragma unroll 1
      for (bool accumulate = false;; accumulate = true) {
        take_step(accumulate, false);
        if (key_ == key_end_) break;
        finish_pv();
        round_to_fragments<T>(scores_, weights_);
      }
      finish_pv();
      round_to_fragments<T>(scores_, weights_);
    }

    TW_DEVICE void take_step(bool accumulate, bool first_block) {
      start_scores();
      start_pv(accumulate);
      signal_next_warpgroup();
      wgmma_wait<1>();
      weigh_scores(first_block);
    }

    TW_DEVICE void signal_next_warpgroup() {
      if (kPingPong) arrive_at_threads(1 + (group_ + 1) % kGroups, 2 * kWarpgroupThreads);
    }

    TW_DEVICE void start_scores() {
      shared_.k_pipeline.wait_full(k_at_);
      if (kPingPong) sync_threads(1 + group_, 2 * kWarpgroupThreads);
      if constexpr (kQueriesInRegisters) {
        start_gemm_nt<T>(scores_, held_queries_.fragments[0], shared_.k[k_at_.stage]);
      } else {
        start_gemm_nt<T>(scores_, shared_.q[q_at_.stage], group_ * kGroupRows, shared_.k[k_at_.stage]);
      }
    }

    TW_DEVICE void weigh_scores(bool first_block) {
      pin_registers<kKeys / 2>(scores_);
      const bool guesses = kGuesses && !first_block && key_ + kKeys <= guess_end_;
      const auto in_all_lanes = [](bool own) -> bool { return __all_sync(~0u, own); };
      if (__builtin_expect(guesses && softmax_.try_to_absorb(scores_, call_.scoring.outer, in_all_lanes), true)) {
        release_operands(false);
        rescale_[0] = rescale_[1] = 1;
        rescales_ = false;
      } else {
        if (guesses) form_scores_again();
        release_operands(first_block);
        weigh_with_maxima(first_block);
      }
      pin_registers<kKeys / 2>(scores_);
      key_ += kKeys;
    }

    TW_DEVICE void release_operands(bool first_block) {
      shared_.k_pipeline.arrive_empty(k_at_);
      k_at_.advance(kKeyStages);
      if (kQueriesInRegisters ? first_block : key_ + kKeys == key_end_) {
        shared_.q_pipeline.arrive_empty(q_at_);
        q_at_.advance(kQueryStages);
      }
    }

    // After a wrong guess, by this warp alone. The item then guesses no more.
    TW_DEVICE void form_scores_again() {
      guess_end_ = -1;
      Strip<kKeys> again[1] = {};
      const auto& keys = shared_.k[k_at_.stage];
      if constexpr (kQueriesInRegisters) {
        warp_gemm<T, kDim>(again, held_queries_, keys.right(0));
      } else {
#pragma unroll 1
        for (int k = 0; k < kDim; k += kFragment)
          warp_gemm<T, kFragment>(again, shared_.q[q_at_.stage].left(warp_row_, k), keys.right(0, k));
      }
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index) scores_[index] = again[0][index];
    }

    TW_DEVICE void weigh_with_maxima(bool first_block) {
      const Mask mask = call_.layout.template mask<false>({0, 0, queries_, 0, keys_});
      const Span shown_keys = kExtras ? shown_keys_ : mask.keys_of({query_ + kFragment - 1, query_ + 1});
      const bool shown = shown_keys.covers({key_, key_ + kKeys});
      if (!call_.scoring.plain() || !shown) {
        if (!call_.scoring.capped || !cap_small_scores()) apply_inner(scores_, call_.scoring);
        const auto keys_of = [&](int row) {
          return kExtras ? spans()[recomputed(row)] : mask.keys_of({query_ + row, query_ + row + 1});
        };
        if (!shown) hide_outside(scores_, keys_of, key_, -INFINITY);
      }
      softmax_.absorb(scores_, call_.scoring.outer, rescale_);
      rescales_ = !first_block && __any_sync(~0u, rescale_[0] != 1 || rescale_[1] != 1);
      // Once every row has seen a key, the blocks that need no mask are likely to stay within the headroom.
      if (guess_end_ == 0 && call_.scoring.plain() && shown_keys.begin < key_ + kKeys) guess_end_ = shown_keys.end;
    }

    // Most blocks lie far inside the cap, where the same bits need no exponential. Returns whether this one does.
    TW_DEVICE bool cap_small_scores() {
      float largest[4] = {};
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index)
        largest[index % 4] = fmaxf(largest[index % 4], fabsf(scores_[index]));
      const float of_lane = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
      if (!__all_sync(~0u, call_.scoring.is_small(of_lane))) return false;
#pragma unroll
      for (float& score : scores_) score = call_.scoring.tanh_of_small(score);
      return true;
    }

    TW_DEVICE void start_pv(bool accumulate) {
      if (rescales_)
        scale_rows(accumulator_, rescale_);  // only now, while the tensor cores have the next scores to form
      shared_.v_pipeline.wait_full(v_at_);
      start_gemm_nn<T>(accumulator_, weights_, shared_.v[v_at_.stage], accumulate);
    }

    TW_DEVICE void finish_pv() {
      wgmma_wait<0>();
      pin_registers<kValueDim / 2>(accumulator_);
      shared_.v_pipeline.arrive_empty(v_at_);
      v_at_.advance(kValueStages);
    }

    // Each warp sends off its own rows, and so waits for no other.
    TW_DEVICE void store_output(const HeadRows& rows, const RunningSoftmax<T>& softmax) {
      const int lane = threadIdx.x % 32;
      float factor[2], lse[2];
      softmax.finish(factor, lse);
      scale_rows(accumulator_, factor);
      if constexpr (kWide) {
        store_strip<T>(accumulator_, call_.out.tensor(), rows, 0, 0, call_.layout.value_dim);
      } else {
        Rounded rounded[kDim / kFragment];
        round_to_fragments<T>(accumulator_, rounded);
        wait_for_tma_stores<0>();
        __syncwarp();
        shared_.q[kQueryStages].store(rounded, recomputed(warp_row_));
        fence_for_async_readers();
        __syncwarp();
        if (cute::elect_one_sync()) call_.out.store(shared_.q[kQueryStages], warp_row_, rows);
      }
      const int row = lane / 4 + lane % 4 * 8;
      if (call_.lse && row < smaller(rows.count, kFragment)) {
        call_.lse[call_.layout.statistic_index(rows.batch, rows.first + row, rows.head)] = lane % 4 ? lse[1] : lse[0];
      }
      __syncwarp();
    }

    const Parameters& call_;
    Shared& shared_;
    const int group_;
    const int warp_row_;
    PipelineState in_queue_, q_at_, k_at_, v_at_;

    HeadRows rows_;  // this warp's
    int queries_, keys_, query_, key_, key_end_;
    Span shown_keys_;  // with extras, to all of this warp's queries
    RunningSoftmax<T> softmax_;
    int guess_end_;  // blocks up to this key skip their maxima, on the guess that no reference moves
    PerRow rescale_;
    bool rescales_;
    RoundedStrips<1, kDim / kFragment> held_queries_;
    float scores_[kKeys / 2];
    uint32_t weights_[kKeys / kFragment][4];
    float accumulator_[kValueDim / 2];
  };
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    forward_sm90(const __grid_constant__ typename Kernel::Parameters call) {
  auto& shared = block_shared<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.q_pipeline.initialise(Kernel::kWarps, 1 + 32 * Kernel::kExtras);
    shared.k_pipeline.initialise(Kernel::kWarps);
    shared.v_pipeline.initialise(Kernel::kWarps);
    shared.queue.initialise(Kernel::kWarps + 3);
  }
  __syncthreads();
  if (!call.claimed) pdl_wait();  // else the kernel before only clears that counter, and the claims wait for it

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<(Kernel::kPingPong ? 32 : 40)>();
    if (Kernel::kExtras && warp == 1) return Kernel::load_queries(call, shared);
    if (!cute::elect_one_sync()) return;
    if (warp == 0) Kernel::send_items(call, shared);
    if (!Kernel::kExtras && warp == 1) Kernel::load_queries(call, shared);
    if (warp == 2) load_key_blocks<Kernel::kExtras>(call.layout, call.k, shared.k, shared.k_pipeline, shared.queue);
    if (warp == 3) load_key_blocks<Kernel::kExtras>(call.layout, call.v, shared.v, shared.v_pipeline, shared.queue);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(Kernel::kPingPong ? 160 : 232)>();
    typename Kernel::Consumer(call, shared, warp - 4).run();
  }
}

template <class Kernel>
void launch_kernel(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid, Gpu& gpu) {
  static_assert(sizeof(typename Kernel::Shared) <= 227 << 10);
  const Layout& layout = problem.layout;
  uint32_t* const claimed = claim_counter(plan.schedule.items, plan.blocks, gpu);
  const typename Kernel::Parameters call{{problem.q, layout.dtype, layout.dim},
                                         {problem.k, layout.dtype, layout.dim, layout.paged()},
                                         {problem.v, layout.dtype, layout.value_dim, layout.paged()},
                                         {problem.out, layout.dtype, layout.value_dim},
                                         layout,
                                         plan.schedule,
                                         static_cast<float*>(problem.lse),
                                         Scoring::of(problem.scale, problem.softcap).for_maximum(),
                                         bounds_valid,
                                         claimed};
  launch<forward_sm90<Kernel>>(gpu, {dim3(plan.blocks), Kernel::kThreads, sizeof(typename Kernel::Shared), 1, true},
                               call);
}

}  // namespace

void launch_forward_sm90(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid, Gpu& gpu) {
  with_type_and_extras(problem.layout, [&]<class T, bool kExtras>() {
    if (plan.dims == kMlaDims)
      return launch_kernel<ForwardKernel<T, kMlaDims.keys, kMlaDims.values, kExtras>>(problem, plan, bounds_valid, gpu);
    if constexpr (!kExtras) {
      if (plan.schedule.tile.queries == 3 * kGroupRows)
        return launch_kernel<ForwardKernel<T, 64, 64, false, 3>>(problem, plan, bounds_valid, gpu);
      if (plan.dims.keys == 96) return launch_kernel<ForwardKernel<T, 96, 96, false>>(problem, plan, bounds_valid, gpu);
    }
    with_constant<64, 128, 192, 256>(plan.dims.keys, [&]<int kDim>() {
      launch_kernel<ForwardKernel<T, kDim, kDim, kExtras>>(problem, plan, bounds_valid, gpu);
    });
  });
}

}  // namespace tilewright::attention
