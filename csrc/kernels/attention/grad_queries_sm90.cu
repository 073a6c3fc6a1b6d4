// dQ on Hopper, for values of more than 128 features. It forms the scores and their gradient a second time. That takes
// less than adding partial dQs in L2, as a block of grad_keys_sm90.cu would have to after every 64 keys.
//
// Tile: 128 queries by 48 or 80 keys. Q and dO stay in shared memory, and dQ in registers.
// Warps: in the producer warpgroup one thread claims items, one loads Q and dO by TMA, and one each K and V. Each of
// two consumer warpgroups takes 64 queries, and computes dS during the other's GEMMs.
// Pipelines: one stage of Q and dO, and two each of K and V.
// Order: one warpgroup walks all of a query's key blocks, from first to last.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/query_items_sm90.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/strips.cuh"

namespace tilewright::attention {
namespace {

template <class T, int kDim>
struct GradQueriesKernel {
  static constexpr int kQueries = grad_queries_tile(kDim).queries, kKeys = grad_queries_tile(kDim).keys;
  static constexpr int kWarps = kQueries / kFragment, kThreads = 32 * kWarps + kWarpgroupThreads, kStages = 2;

  struct Parameters {
    HeadsMap<kQueries> q, grad_out;
    HeadsMap<kKeys> k, v;
    Heads grad_q;
    Layout layout;
    Schedule schedule;
    Workspace workspace;
    float scale;
    Scoring scoring;
  };

  struct Shared {
    SharedTile<kQueries, kDim> q, grad_out;
    SharedTile<kKeys, kDim> k[kStages], v[kStages];
    Pipeline<1> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
    WorkQueue<Item> queue;
  };

  TW_DEVICE static void send_items(const Parameters& call, Shared& shared) {
    const Workspace& workspace = call.workspace;
    const uint32_t items = !workspace.bounds_valid || *workspace.bounds_valid ? call.schedule.items : 0;
    send_query_items<true>(call.layout, call.schedule, items, workspace.claimed + 1, shared.queue);
  }

  TW_DEVICE static void load_queries(const Parameters& call, Shared& shared) {
    PipelineState in_queue, at;
    for (Item item; !(item = shared.queue.template receive<false>(in_queue)).is_end(); at.advance(1)) {
      const HeadRows rows = query_rows(item.sequence, item.head, item.block * kQueries);
      Barrier& loaded = shared.q_pipeline.begin_loads(at, 2 * shared.q.kBytes);
      call.q.load(shared.q, rows, loaded);
      call.grad_out.load(shared.grad_out, rows, loaded);
    }
  }

  class Consumer {
   public:
    TW_DEVICE Consumer(const Parameters& call, Shared& shared, int warp)
        : call_(call), shared_(shared), group_row_(warp / 4 * kGroupRows), warp_row_(warp * kFragment) {}

    TW_DEVICE void run() {
      for (PipelineState in_queue, q_at;; q_at.advance(1)) {
        const Item item = shared_.queue.template receive<true>(in_queue);
        if (same_in_warp(item.head) < 0) return;
        const int query = item.block * kQueries + warp_row_;
        const HeadRows rows = query_rows(item.sequence, item.head, query);
#pragma unroll
        for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
          const int row = smaller(Lanes::row(own_row), rows.count - 1);
          const int64_t statistic = call_.layout.statistic_index(rows.batch, rows.first + row, rows.head);
          log2_totals_[own_row] = call_.workspace.log2_totals[statistic];
          deltas_[own_row] = call_.workspace.deltas[statistic];
          seen_[own_row] = call_.layout.mask(item.sequence).keys_of({query + row, query + row + 1});
        }
        const int first = same_in_warp(item.first_partner) * kKeys,
                  last = first + (same_in_warp(item.partners) - 1) * kKeys;
#pragma unroll
        for (float& sum : grad_q_) sum = 0;
        shared_.q_pipeline.wait_full(q_at);
#pragma unroll 1
        for (int key = first; key <= last; key += kKeys) take_step(key, key == last);
        scale_all(grad_q_, call_.scale);
        store_strip<T>(grad_q_, call_.grad_q, rows, 0, 0, call_.layout.dim);
      }
    }

   private:
    TW_DEVICE void take_step(int key, bool last) {
      Strip<kKeys> weights, grads;
      shared_.k_pipeline.wait_full(keys_at_);
      start_gemm_nt<T>(weights, shared_.q, group_row_, shared_.k[keys_at_.stage]);
      shared_.v_pipeline.wait_full(keys_at_);
      start_gemm_nt<T>(grads, shared_.grad_out, group_row_, shared_.v[keys_at_.stage]);
      wgmma_wait<1>();
      pin_registers<kKeys / 2>(weights);
      call_.scoring.capped ? weigh<true>(weights) : weigh<false>(weights);
      pin_registers<kKeys / 2>(weights);
      wgmma_wait<0>();
      pin_registers<kKeys / 2>(grads);
      shared_.v_pipeline.arrive_empty(keys_at_);
      if (last) shared_.q_pipeline.arrive_empty({});

#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index)
        grads[index] = (grads[index] - deltas_[Lanes::own_row(index)]) * weights[index];
      if (!__all_sync(~0u, seen_[0].covers({key, key + kKeys}) && seen_[1].covers({key, key + kKeys})))
        hide_outside(grads, seen_, key, 0);
      Rounded rounded[kKeys / kFragment];
      round_to_fragments<T>(grads, rounded);
      start_gemm_nn<T>(grad_q_, rounded, shared_.k[keys_at_.stage]);
      wgmma_wait<0>();
      pin_registers<kDim / 2>(grad_q_);
      shared_.k_pipeline.arrive_empty(keys_at_);
      keys_at_.advance(kStages);
    }

    // Turns products into the forward pass's weights, times the cap's slopes.
    template <bool kCapped>
    TW_DEVICE void weigh(Strip<kKeys>& products) const {
#pragma unroll
      for (int index = 0; index < kKeys / 2; ++index) {
        const float score = kCapped ? call_.scoring.tanh_of(products[index]) : products[index];
        products[index] =
            math::exp2(math::multiply_add(score, call_.scoring.outer, -log2_totals_[Lanes::own_row(index)]));
        if (kCapped) products[index] *= math::multiply_add(score, -score, 1);
      }
    }

    const Parameters& call_;
    Shared& shared_;
    const int group_row_;
    const int warp_row_;
    PipelineState keys_at_;
    PerRow log2_totals_, deltas_;
    Span seen_[Lanes::kRows];
    Strip<kDim> grad_q_;
  };
};

// It needs nothing of the kernel before, which lets it start only after the statistics are ready. So a block's first
// item fills an SM that the other has left, and its first claim does the waiting.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    grad_queries_sm90(const __grid_constant__ typename Kernel::Parameters call) {
  auto& shared = block_shared<typename Kernel::Shared>();
  if (threadIdx.x == 0) {
    shared.q_pipeline.initialise(Kernel::kWarps);
    shared.k_pipeline.initialise(Kernel::kWarps);
    shared.v_pipeline.initialise(Kernel::kWarps);
    shared.queue.initialise(Kernel::kWarps + 3);
  }
  __syncthreads();
  pdl_launch_dependents();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (!cute::elect_one_sync()) return;
    if (warp == 0) Kernel::send_items(call, shared), pdl_wait();
    if (warp == 1) Kernel::load_queries(call, shared);
    if (warp == 2) load_key_blocks<false>(call.layout, call.k, shared.k, shared.k_pipeline, shared.queue);
    if (warp == 3) load_key_blocks<false>(call.layout, call.v, shared.v, shared.v_pipeline, shared.queue);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    typename Kernel::Consumer(call, shared, warp - 4).run();
  }
}

}  // namespace

void launch_grad_queries_sm90(const Backward& problem, const Plan& plan, const Workspace& workspace, Gpu& gpu) {
  const Layout& layout = problem.layout;
  with_half_dtype(layout.dtype, [&]<DType kDType>() {
    with_constant<192, 256>(plan.dims.keys, [&]<int kDim>() {
      using Kernel = GradQueriesKernel<TypeOf<kDType>, kDim>;
      static_assert(sizeof(typename Kernel::Shared) <= 227 << 10);
      const typename Kernel::Parameters call{{problem.q, layout.dtype, layout.dim},
                                             {problem.grad_out, layout.dtype, layout.value_dim},
                                             {problem.k, layout.dtype, layout.dim},
                                             {problem.v, layout.dtype, layout.value_dim},
                                             problem.grad_q,
                                             layout,
                                             plan.schedule,
                                             workspace,
                                             static_cast<float>(problem.scale),
                                             Scoring::of(problem.scale, problem.softcap)};
      launch<grad_queries_sm90<Kernel>>(
          gpu, {dim3(plan.blocks), Kernel::kThreads, sizeof(typename Kernel::Shared), 1, true}, call);
    });
  });
}

}  // namespace tilewright::attention
