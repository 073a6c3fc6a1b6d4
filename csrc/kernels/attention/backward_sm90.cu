// The backward pass on Hopper. A block keeps one key block's K and V in shared memory, and its dK and dV in the
// registers of two warpgroups, 64 keys each. For each query block they form the transposed scores and their gradient,
// add to dK and dV, and exchange dS so that each can form half of a partial dQ.
//
// In the third warpgroup one warp claims items and loads the query blocks, one loads K and V, and two take turns to
// send off results. Those two do the waiting for tickets, while the products go on.
#include "device/counters_sm80.cuh"
#include "device/work_queue_sm90.cuh"
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/tiles_sm90.cuh"

namespace tilewright::attention {
namespace {

constexpr int kConsumerWarps = 8, kThreads = 3 * kWarpgroupThreads;
constexpr int kWriters = 2;

template <class T, int kDim>
struct BackwardKernel {
  static constexpr int kQueries = backward_tile(kDim).queries, kKeys = backward_tile(kDim).keys;
  static constexpr int kStages = 2;
  static constexpr int kSlabs = kDim / kSlabCols;

  struct Parameters {
    HeadsMap<kQueries> q, grad_out;
    HeadsMap<kKeys> k, v, grad_k, grad_v;
    Layout layout;
    BackwardPlan plan;
    Workspace workspace;
    float scale;
    float log2_scale;
  };

  // A result on its way out.
  union Outgoing {
    float sums[2][kGroupRows][kSlabCols];  // a warpgroup's each
    SharedTile<kKeys, kDim> key_gradient;
  };

  struct Shared {
    SharedTile<kKeys, kDim> k, v;
    SharedTile<kQueries, kDim> q[kStages], grad_out[kStages];
    SharedTile<kKeys, kQueries> grad_scores[2];
    Outgoing outgoing[kWriters];
    float log2_totals[kStages][kQueries], deltas[kStages][kQueries];
    RingBarriers<1> key_ring;
    RingBarriers<kStages> query_ring;
    RingBarriers<kWriters> outgoing_ring;
    Barrier grad_scores_stored[2];
    WorkQueue<Item> queue;
  };

  // Calls body(query block, head). With the head changing fastest, the next key block would be further ahead than L2
  // can bridge.
  template <class Body>
  TW_DEVICE static void for_each_step(const Parameters& call, const Item& item, Body&& body) {
#pragma unroll 1
    for (int head = item.head; head < item.head + call.plan.schedule.heads_per_item; ++head) {
#pragma unroll 1
      for (int step = 0; step < item.partners; ++step) body(item.partner(step), head);
    }
  }

  // Claims each item as late as it can: one that is claimed and not started holds up those that wait for it.
  TW_DEVICE static void load_queries(const Parameters& call, Shared& shared) {
    const Workspace& workspace = call.workspace;
    const int lane = threadIdx.x % 32;
    const uint32_t items = !workspace.bounds_valid || *workspace.bounds_valid ? call.plan.schedule.items : 0;
    RingPosition in_queue, at;
    while (true) {
      const uint32_t number = same_in_warp(lane == 0 ? atomicAdd(workspace.claimed, 1) : 0);
      Item item = Item::end();
      if (number < items && !call.plan.schedule.find(call.layout, number, item)) continue;
      if (lane == 0) shared.queue.send(item, in_queue);
      if (item.is_end()) return;

      for_each_step(call, item, [&](int block, int head) {
        const HeadRows rows = query_rows(item.sequence, head, block * kQueries);
        Barrier& loaded = shared.query_ring.full[at.stage];
        shared.query_ring.wait_empty(at);
        if (cute::elect_one_sync()) {
          loaded.arrive_and_expect_tx(2 * shared.q[0].kBytes);
          call.q.load(shared.q[at.stage], rows, loaded);
          call.grad_out.load(shared.grad_out[at.stage], rows, loaded);
        }
        // Rows past the end are zeros throughout, and so add nothing although their weights are 1.
        const int64_t first = call.layout.statistic_index(rows.batch, rows.first, head);
#pragma unroll
        for (int base = 0; base < kQueries; base += 32) {
          const int row = base + lane;
          const int64_t index = first + smaller(row, rows.count - 1);
          copy_async_if<4>(shared_address(&shared.log2_totals[at.stage][row]), workspace.log2_totals + index,
                           row < rows.count);
          copy_async_if<4>(shared_address(&shared.deltas[at.stage][row]), workspace.deltas + index, row < rows.count);
        }
        reinterpret_cast<ArrivalBarrier&>(loaded).arrive_after_copies();
        at.advance(kStages);
      });
    }
  }

  TW_DEVICE static void load_keys(const Parameters& call, Shared& shared) {
    RingPosition in_queue, at;
    for (Item item; !(item = shared.queue.template receive<false>(in_queue)).is_end();) {
      if (item.partners == 0) continue;
      const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
      call.k.template prefetch<kDim>(rows);
      call.v.template prefetch<kDim>(rows);
      Barrier& loaded = shared.key_ring.begin_loads(at, 2 * shared.k.kBytes);
      call.k.load(shared.k, rows, loaded);
      call.v.load(shared.v, rows, loaded);
      at.advance(1);
    }
  }

  // Follows every result, and sends off those that come through its own stage.
  class Writer {
   public:
    TW_DEVICE Writer(const Parameters& call, Shared& shared, int stage) : call_(call), shared_(shared), stage_(stage) {}

    TW_DEVICE void run() {
      RingPosition in_queue;
      for (const Item* item; !(item = &shared_.queue.peek(in_queue))->is_end();
           shared_.queue.template pop<false>(in_queue)) {
        for_each_step(call_, *item, [&](int block, int head) {
          if (takes_next()) add_query_sums(*item, block, head);
        });
#pragma unroll 1
        for (int result = 0; result < (call_.plan.parts == 1 ? 2 : 2 * kSlabs); ++result) {
          if (takes_next()) call_.plan.parts == 1 ? store_key_gradient(*item, result) : add_key_sums(*item, result);
        }
      }
    }

   private:
    TW_DEVICE bool takes_next() { return results_++ % kWriters == stage_; }

    TW_DEVICE const Outgoing& receive() {
      shared_.outgoing_ring.full[stage_].wait((results_ - 1) / kWriters % 2);
      return shared_.outgoing[stage_];
    }

    TW_DEVICE void release() {
      wait_for_box_stores<0>();
      shared_.outgoing_ring.empty[stage_].arrive();
    }

    TW_DEVICE void add_query_sums(const Item& item, int block, int head) {
      const Workspace& workspace = call_.workspace;
      const HeadRows rows = query_rows(item.sequence, head, block * kQueries);
      uint32_t* counter = workspace.query_tickets;
      if (counter) counter += call_.plan.query_counters.of(item, head, item.sequence.query_begin, kQueries, block);
      add_in_turn(workspace.query_sums, 0, rows, kSlabs, counter,
                  item.ticket(call_.layout.mask(item.sequence), {kQueries, kKeys}, block));
    }

    // dV's slabs come first, and then dK's.
    TW_DEVICE void add_key_sums(const Item& item, int slab) {
      const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
      const int64_t counters =
          call_.plan.key_counters.of(item, item.key_head, item.sequence.key_begin, kKeys, item.block);
      const int part = item.head / call_.plan.schedule.heads_per_item % call_.plan.parts;
      add_in_turn(call_.workspace.key_sums, slab, rows, 1, call_.workspace.key_tickets + counters * 2 * kSlabs + slab,
                  part);
    }

    // The stage holds two slabs of 64 rows, or one of 128. Without a counter, the order is free.
    TW_DEVICE void add_in_turn(const Sums& sums, int first_slab, const HeadRows& rows, int slabs, uint32_t* counter,
                               int ticket) {
      float* const destination = sums.at(first_slab, rows.batch, rows.first, rows.head);
      const int bytes = smaller(rows.count, 2 * kGroupRows / slabs) * kSlabCols * sizeof(float);
      const bool first = counter && ticket == 0;
      if (counter && !first) {
        wait_for_count(counter, ticket);
        fence_for_global_copies();
      }
      const Outgoing& outgoing = receive();
      for (int slab = 0; slab < slabs; ++slab) {
        float* const to = destination + slab * sums.slab_stride;
        first ? store_bytes(to, outgoing.sums[slab], bytes) : add_floats(to, outgoing.sums[slab], bytes);
      }
      release();
      if (!counter) return;
      wait_for_stored_bytes();
      fence_for_global_copies();
      count_up(counter);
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
        : call_(call), shared_(shared), group_(warp / 4), warp_row_(warp * kWarpRows) {}

    TW_DEVICE void run() {
      RingPosition in_queue, keys_at;
      while (true) {
        const Item& item = shared_.queue.peek(in_queue);
        if (same_in_warp(item.head) < 0) return;
#pragma unroll
        for (int index = 0; index < kDim / 2; ++index) grad_k_[index] = grad_v_[index] = 0;
        if (const int partners = same_in_warp(item.partners); partners > 0) {
          shared_.key_ring.wait_full(keys_at);
          walk(item, partners);
          shared_.key_ring.arrive_empty(keys_at);
          keys_at.advance(1);
        }
        if (call_.plan.parts == 1) {
          send_key_gradient(grad_v_);
          scale_rows(grad_k_, {call_.scale, call_.scale});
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
    TW_DEVICE void walk(const Item& item, int partners) {
      const Mask mask{same_in_warp(item.sequence.queries), same_in_warp(item.sequence.keys), call_.layout.reach};
      const int key = same_in_warp(item.block) * kKeys + warp_row_;
      const int query_begin = same_in_warp(item.sequence.query_begin);
      const int first = same_in_warp(item.partner(0)) * kQueries;
      const int stride = same_in_warp(item.walks_down) ? -kQueries : kQueries;
      // One loop for all heads: two would spill registers.
#pragma unroll 1
      for (int left = partners * call_.plan.schedule.heads_per_item, step = 0; left > 0; --left) {
        take_step(mask, first + step * stride, key, query_begin);
        if (++step == partners) step = 0;
      }
    }

    // `query` and `key` are where this warp's scores start in their sequence.
    TW_DEVICE void take_step(const Mask& mask, int query, int key, int query_begin) {
      const int stage = queries_at_.stage;
      float weights[kQueries / 2], grad_scores[kQueries / 2];
      shared_.query_ring.wait_full(queries_at_);
      start_row_products<T>(weights, shared_.k, group_ * kGroupRows, shared_.q[stage]);
      start_row_products<T>(grad_scores, shared_.v, group_ * kGroupRows, shared_.grad_out[stage]);

      wgmma_wait<1>();
      pin_registers<kQueries / 2>(weights);
      for_each_score(shared_.log2_totals[stage], [&](int index, float log2_total) {
        weights[index] = math::exp2(math::multiply_add(weights[index], call_.log2_scale, -log2_total));
      });
      if (!mask.shows_all({query, query + kQueries}, {key, key + kWarpRows})) {
        const int row = key + threadIdx.x % 32 / 4;
        hide_outside(weights, {mask.queries_of({row, row + 1}), mask.queries_of({row + 8, row + 9})}, query, 0);
      }
      pin_registers<kQueries / 2>(weights);

      wgmma_wait<0>();
      pin_registers<kQueries / 2>(grad_scores);
      for_each_score(shared_.deltas[stage], [&](int index, float delta) {
        grad_scores[index] = (grad_scores[index] - delta) * weights[index];
      });
      uint32_t rounded_weights[kQueries / kStepDepth][4], rounded_grads[kQueries / kStepDepth][4];
      round_to_fragments<T>(grad_scores, rounded_grads);
      round_to_fragments<T>(weights, rounded_weights);
      // The other warpgroup has stored the step before, and so has read this buffer for the one before that.
      shared_.grad_scores[stage].store(rounded_grads, warp_row_);
      publish(shared_.grad_scores_stored[stage]);

      // dV's product covers the wait for the other half of dS, and dK's the sending of dQ.
      float query_sums[kSlabCols / 2];
      start_weighted_sums<T>(grad_v_, rounded_weights, shared_.grad_out[stage]);
      start_query_sums(query_sums);
      start_weighted_sums<T>(grad_k_, rounded_grads, shared_.q[stage]);
      wgmma_wait<1>();
      pin_registers<kSlabCols / 2>(query_sums);
      send_sums(query_sums, query_begin);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(grad_k_);
      pin_registers<kDim / 2>(grad_v_);
      shared_.query_ring.arrive_empty(queries_at_);
      queries_at_.advance(kStages);
    }

    // Calls body(index, the statistic of that score's query).
    template <class Body>
    TW_DEVICE static void for_each_score(const float (&statistics)[kQueries], Body&& body) {
#pragma unroll
      for (int run = 0; run < kQueries / 8; ++run) {
        const float2 pair = reinterpret_cast<const float2*>(statistics)[4 * run + threadIdx.x % 4];
#pragma unroll
        for (int index = 0; index < 4; ++index) body(4 * run + index, index % 2 ? pair.y : pair.x);
      }
    }

    // Once every warp has done this, what they stored is there for the tensor cores and the copy engine.
    TW_DEVICE static void publish(Barrier& stored) {
      fence_for_async_readers();
      __syncwarp();
      if (threadIdx.x % 32 == 0) stored.arrive();
    }

    // A warpgroup's 64 x 64 of the partial dQ: one of two slabs, or half the rows of the only one.
    TW_DEVICE void start_query_sums(float (&sums)[kSlabCols / 2]) {
      shared_.grad_scores_stored[queries_at_.stage].wait(queries_at_.phase);
      const auto grad_scores =
          shared_.grad_scores[queries_at_.stage].template operand<true>(0, kSlabs == 1 ? group_ : 0);
      const auto keys = shared_.k.template operand<true>(0, kSlabs == 1 ? 0 : group_);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kKeys / kStepDepth; ++step)
        wgmma<T, kSlabCols>(sums, grad_scores, keys, step, step > 0);
      wgmma_commit();
    }

    // 64 x 64 sums, of a sequence that starts at `first_row` of its tensor.
    TW_DEVICE void send_sums(const float* sums, int first_row) {
      const int lane = threadIdx.x % 32, row = warp_row_ + lane / 4;
      const uint32_t first = shared_address(&shared_.outgoing[outgoing_at_.stage]) + row * kSlabCols * sizeof(float) +
                             stored_run(first_row + row, 0) * 32 + lane % 4 * 8;
      shared_.outgoing_ring.wait_empty(outgoing_at_);
#pragma unroll
      for (int pair = 0; pair < kSlabCols / 4; ++pair) {
        const int run = pair / 2, half = pair % 2;
        store_shared((first ^ run % 4 * 32) + run / 4 * 128 + half * 8 * kSlabCols * sizeof(float), sums[2 * pair],
                     sums[2 * pair + 1]);
      }
      publish(shared_.outgoing_ring.full[outgoing_at_.stage]);
      outgoing_at_.advance(kWriters);
    }

    TW_DEVICE void send_key_gradient(const float (&sums)[kDim / 2]) {
      uint32_t rounded[kDim / kStepDepth][4];
      round_to_fragments<T>(sums, rounded);
      shared_.outgoing_ring.wait_empty(outgoing_at_);
      shared_.outgoing[outgoing_at_.stage].key_gradient.store(rounded, warp_row_);
      publish(shared_.outgoing_ring.full[outgoing_at_.stage]);
      outgoing_at_.advance(kWriters);
    }

    const Parameters& call_;
    Shared& shared_;
    const int group_;
    const int warp_row_;
    RingPosition queries_at_, outgoing_at_;
    float grad_k_[kDim / 2], grad_v_[kDim / 2];
  };
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) backward_sm90(const __grid_constant__ typename Kernel::Parameters call) {
  auto& shared = whole_shared<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    for (Barrier& stored : shared.grad_scores_stored) stored.init(kConsumerWarps);
    shared.key_ring.initialise(kConsumerWarps);
    shared.query_ring.initialise(kConsumerWarps, 1 + 32);
    shared.outgoing_ring.initialise(1, kConsumerWarps);
    shared.queue.initialise(kConsumerWarps + 1 + kWriters);
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) {
      Kernel::load_queries(call, shared);
    } else if (cute::elect_one_sync()) {
      warp == 1 ? Kernel::load_keys(call, shared) : typename Kernel::Writer(call, shared, warp - 2).run();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    typename Kernel::Consumer(call, shared, warp - 4).run();
  }
}

template <class Kernel>
void launch_backward(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  const Layout& layout = problem.layout;
  const typename Kernel::Parameters call{{problem.q, layout},
                                         {problem.grad_out, layout},
                                         {problem.k, layout},
                                         {problem.v, layout},
                                         {problem.grad_k, layout},
                                         {problem.grad_v, layout},
                                         layout,
                                         plan,
                                         workspace,
                                         static_cast<float>(problem.scale),
                                         log2_scale(problem.scale)};
  launch<backward_sm90<Kernel>>(gpu, {dim3(plan.blocks), kThreads, sizeof(typename Kernel::Shared), 1, true}, call);
}

}  // namespace

void launch_backward_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  with_type_and_dim(problem.layout.dtype, plan.dim, [&]<class T, int kDim>() {
    launch_backward<BackwardKernel<T, kDim>>(problem, plan, workspace, gpu);
  });
}

}  // namespace tilewright::attention
