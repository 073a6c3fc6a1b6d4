// Decoding with the bits of prefill, for too few items to fill the GPU. Splits of the keys would change the order of a
// row's sums. But only that sum is serial, and each feature has its own.
//
// First pass: any block forms the scores of any 128 keys, and stores them with their maxima.
// Second pass: a block takes 64 features of an item, 16 to a warp, through all its keys in order. Four more warps load.
// An item has at most 8 rows, so each lane has one.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/softmax.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kGroupThreads = 128, kWarps = kGroupThreads / 32, kWarpKeys = kTwoPassTile.keys / kWarps;

// One row's, for one key block. Lanes read the scores as they wrote them.
struct Scores {
  Vector<float> of_fragments[kTwoPassTile.keys / kFragment][Lanes::kPeers];
  alignas(16) float maxima[kWarps];
  float unused[12];  // puts the next row in other banks
};
static_assert(sizeof(Scores) == kTwoPassRowBytes);

struct Parameters : ForwardParameters {
  Scores* scores;  // [items, most_blocks, most_rows]
  int most_blocks;
};

// A block's item, whose rows are each query's heads of one group.
struct Rows {
  Item item;
  Span queries;
  Span keys;  // from the start of a key block
  int count;

  // For one thread. Without an item there are no rows.
  TW_DEVICE void find(const Parameters& call) {
    const Schedule& schedule = call.schedule;
    count = 0;
    if ((call.bounds_valid && !*call.bounds_valid) || !schedule.find(call.layout, blockIdx.x, item)) return;
    queries = Span::of_block(item.block, schedule.tile.queries, item.sequence.queries);
    if (call.layout.has_runs()) {  // then an item has one query
      schedule.cut_run(call.layout, queries, item);
      queries = {0, 1};
    }
    keys = call.layout.from_block_start(item.sequence_index, call.layout.mask(item.sequence).keys_of(queries),
                                        kTwoPassTile.keys);
    count = queries.size() * schedule.heads_per_item;
  }

  TW_DEVICE int blocks() const { return ceil_div(keys.size(), kTwoPassTile.keys); }
  TW_DEVICE int first_key(int block) const { return keys.begin + block * kTwoPassTile.keys; }
  TW_DEVICE int query(const Parameters& call, int row) const {
    return queries.begin + row / call.schedule.heads_per_item;
  }
  TW_DEVICE int head(const Parameters& call, int row) const { return item.head + row % call.schedule.heads_per_item; }

  TW_DEVICE Scores* scores(const Parameters& call, int block) const {
    const int most_rows = call.schedule.tile.queries * call.schedule.heads_per_item;
    return call.scores + (int64_t{blockIdx.x} * call.most_blocks + block) * most_rows;
  }

  // The first key stands in for those before it, which are hidden.
  template <int kCols>
  TW_DEVICE void start_copies(SmemTile<kTwoPassTile.keys, kCols>& tile, const Parameters& call, const Heads& tensor,
                              int block, int first_col, int cols) const {
    const int first = first_key(block), last = keys.end - 1;
    const auto copy = [&](auto address_of) {
      tile.template start_copies<kGroupThreads>(keys.end - first, cols - first_col, [&](int row) {
        return address_of(smaller(larger(first + row, 0), last)) + 2 * first_col;
      });
    };
    if (call.layout.paged()) {
      copy([&](int key) {
        const Pages::Place place = call.layout.pages.place(item.sequence_index, key);
        return tensor.at(place.page, place.row, item.key_head);
      });
    } else {
      const char* const start = tensor.at(item.sequence.batch, item.sequence.key_begin, item.key_head);
      copy([&](int key) { return start + key * tensor.row_stride; });
    }
  }
};

template <int kDim>
struct ScoresShared {
  SmemTile<kTwoPassTile.keys, kDim> k;
  SmemTile<kFragment, kDim> q;
  Rows rows;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kGroupThreads) form_scores(const __grid_constant__ Parameters call) {
  auto& shared = block_shared<ScoresShared<kDim>>();
  pdl_wait();
  pdl_launch_dependents();
  if (threadIdx.x == 0) shared.rows.find(call);
  __syncthreads();
  const Rows rows = shared.rows;
  if (rows.count == 0 || blockIdx.y >= rows.blocks()) return;

  const Sequence& sequence = rows.item.sequence;
  shared.q.template start_copies<kGroupThreads>(rows.count, call.layout.dim, [&](int row) {
    return call.q.at(sequence.batch, sequence.query_begin + rows.query(call, row), rows.head(call, row));
  });
  const int warp = threadIdx.x / 32, row = Lanes::row(0), query = rows.query(call, row);
  const Span shown[] = {call.layout.mask(sequence).keys_of({query, query + 1}), {0, 0}};
#pragma unroll 1
  for (int block = blockIdx.y; block < rows.blocks(); block += gridDim.y) {
    rows.start_copies(shared.k, call, call.k, block, 0, call.layout.dim);
    finish_copies();
    Strip<kWarpKeys> strips[1] = {};
    warp_gemm<T, kDim>(strips, shared.q.left(0), shared.k.right(warp * kWarpKeys));
    __syncthreads();
    apply_inner(strips[0], call.scoring);
    hide_outside(strips[0], shown, rows.first_key(block) + warp * kWarpKeys, -INFINITY);
    const float largest = largest_in_row(strips[0], 0);
    if (row >= rows.count) continue;
    Scores& scores = rows.scores(call, block)[row];
#pragma unroll
    for (int fragment = 0; fragment < kWarpKeys / kFragment; ++fragment) {
      const auto own = [&](int col) { return strips[0][Lanes::index(0, 4 * fragment + col)]; };
      scores.of_fragments[warp * kWarpKeys / kFragment + fragment][Lanes::peer()] = {own(0), own(1), own(2), own(3)};
    }
    if (Lanes::peer() == 0) scores.maxima[warp] = largest;
  }
}

// kKeys at a time pass through the softmax, as in prefill.
template <class T, int kKeys, int kStages>
struct ValuesPass {
  struct Shared {
    SmemTile<kTwoPassTile.keys, kTwoPassFeatures> v[kStages];
    Scores scores[kStages][kTwoPassTile.queries];
    Rows rows;
  };

  const Parameters& call;
  Shared& shared;
  const Rows rows;

  TW_DEVICE void load() const {
    constexpr int kUnits = offsetof(Scores, unused) / 16;
    const int blocks = rows.blocks();
#pragma unroll 1
    for (int block = 0; block < blocks + kStages - 1; ++block) {
      if (block >= kStages - 1) {
        wait_for_copies<kStages - 2>();
        sync_block_across_roles();
      }
      if (block < blocks) {
        const int stage = block % kStages;
        rows.start_copies(shared.v[stage], call, call.v, block, blockIdx.y * kTwoPassFeatures, call.layout.value_dim);
        if (block == 0) pdl_wait();
        const auto* const scores = reinterpret_cast<const char*>(rows.scores(call, block));
#pragma unroll 1
        for (int unit = threadIdx.x; unit < rows.count * kUnits; unit += kGroupThreads) {
          const int offset = unit / kUnits * sizeof(Scores) + unit % kUnits * 16;
          copy_async<16>(shared_address(shared.scores[stage]) + offset, scores + offset);
        }
      }
      commit_copies();
    }
  }

  TW_DEVICE void add_up(int first_col) const {
    const int row = Lanes::row(0);
    RunningSoftmax<T> softmax;
    Strip<kFragment> accumulator[1] = {};
#pragma unroll 1
    for (int block = 0; block < rows.blocks(); ++block) {
      sync_block_across_roles();
      const Scores& scores = shared.scores[block % kStages][smaller(row, rows.count - 1)];
#pragma unroll
      for (int key = 0; key < kTwoPassTile.keys; key += kKeys) {
        Strip<kKeys> strip = {};
#pragma unroll
        for (int fragment = 0; fragment < kKeys / kFragment; ++fragment) {
          const Vector<float> four = scores.of_fragments[key / kFragment + fragment][Lanes::peer()];
#pragma unroll
          for (int col = 0; col < 4; ++col) strip[Lanes::index(0, 4 * fragment + col)] = four[col];
        }
        PerRow largest = {scores.maxima[key / kWarpKeys], 0}, rescale;
#pragma unroll
        for (int part = 1; part < kKeys / kWarpKeys; ++part)
          largest[0] = fmaxf(largest[0], scores.maxima[key / kWarpKeys + part]);
        softmax.absorb(strip, [&](int own_row) { return largest[own_row]; }, call.scoring.outer, rescale);
        RoundedStrips<1, kKeys / kFragment> weights;
        round_to_fragments<T>(strip, weights.fragments[0]);
        // Nothing is left that depends on a lane's second row, so the compiler drops its exponentials.
        for (Rounded& fragment : weights.fragments[0]) fragment[1] = fragment[3] = 0;
        softmax.total[1] = softmax.reference[1] = 0, rescale[1] = 1;
        scale_rows(accumulator[0], rescale);
        warp_gemm<T, kKeys>(accumulator, weights, shared.v[block % kStages].template right<true>(first_col, key));
      }
    }
    PerRow factor, lse;
    softmax.finish(factor, lse);
    scale_rows(accumulator[0], factor);
    if (row >= rows.count) return;
    const Layout& layout = call.layout;
    const int batch = rows.item.sequence.batch, token = rows.item.sequence.query_begin + rows.query(call, row);
    const int col = blockIdx.y * kTwoPassFeatures + first_col, head = rows.head(call, row);
    store_row<T>(accumulator[0], 0, call.out.at(batch, token, head) + 2 * col, layout.value_dim - col);
    if (call.lse && col == 0 && Lanes::peer() == 0) call.lse[layout.statistic_index(batch, token, head)] = lse[0];
  }
};

// The first pass let it start only after its own wait, so all but the scores are final.
template <class Pass>
__global__ void __launch_bounds__(2 * kGroupThreads) add_values(const __grid_constant__ Parameters call) {
  auto& shared = block_shared<typename Pass::Shared>();
  if (threadIdx.x == 0) shared.rows.find(call);
  __syncthreads();
  const Pass pass{call, shared, shared.rows};
  if (const int warp = warp_index(); pass.rows.count > 0)
    warp < kWarps ? pass.load() : pass.add_up((warp - kWarps) * kFragment);
  pdl_wait();  // in a block without keys too: the next kernel waits for this one alone
}

}  // namespace

void launch_two_passes(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid, Gpu& gpu) {
  const Layout& layout = problem.layout;
  const Parameters call{ForwardParameters::of(problem, plan, bounds_valid),
                        static_cast<Scores*>(gpu.scratch(forward_workspace_bytes(layout, plan))),
                        two_pass_blocks(layout, plan.schedule)};
  const dim3 slices(plan.schedule.items, ceil_div(layout.value_dim, kTwoPassFeatures));
  // A block that has an SM to itself needs more stages to keep its share of memory busy.
  const bool deep = gpu.info.hopper_kernels && int64_t{slices.x} * slices.y <= gpu.info.sm_count;
  with_half_dtype(layout.dtype, [&]<DType kDType>() {
    using T = TypeOf<kDType>;
    with_constant<64, 128, 256>(plan.dims.keys, [&]<int kDim>() {
      launch<form_scores<T, kDim>>(gpu,
                                   {.blocks = dim3(plan.schedule.items, plan.splits),
                                    .threads = kGroupThreads,
                                    .shared_bytes = sizeof(ScoresShared<kDim>),
                                    .pdl = true},
                                   call);
    });
    with_constant<32, 64, 128>(invariant_keys(layout, gpu.info), [&]<int kKeys>() {
      with_constant<4, 8>(deep ? 8 : 4, [&]<int kStages>() {
        using Pass = ValuesPass<T, kKeys, kStages>;
        static_assert(kStages > 4 || sizeof(typename Pass::Shared) <= kPortableSharedBytes);
        launch<add_values<Pass>>(gpu,
                                 {.blocks = slices,
                                  .threads = 2 * kGroupThreads,
                                  .shared_bytes = sizeof(typename Pass::Shared),
                                  .pdl = true},
                                 call);
      });
    });
  });
}

}  // namespace tilewright::attention
