// The forward pass on any GPU, and decoding on all of them. A block takes one item, and each warp some of its rows. V
// arrives while the scores are formed, and the next K while they are used.
//
// In decoding, the rows are each query's heads of one group, and the grid's second dimension splits the key blocks.
// Under batch invariance it splits nothing, and takes whatever call no kernel of prefill can.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/softmax.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::attention {
namespace {

struct Parameters : ForwardParameters {
  Partials partials;
  bool in_step;
};

template <class T, int kDim, bool kDecoding, bool kWithExtras, bool kRoomy, int kInvariantKeys = 0>
class ForwardBlock {
 public:
  static constexpr bool kExtras = kWithExtras, kDrops = kExtras && !kDecoding;
  static constexpr Tile kTile =
      kDecoding ? decoding_tile(kDim, kForAmd) : portable_forward_tile(kDim, kForAmd, kExtras, kRoomy);
  static constexpr bool kInvariant = kInvariantKeys > 0;
  static constexpr int kRows = kTile.queries, kKeys = kInvariant ? kInvariantKeys : kTile.keys;
  static constexpr int kThreads = kForAmd || (kDim == 256 && !kDecoding) ? 256 : 128;
  // With the extras' 64 keys and as many features, a third block fits an SM, and is worth the few registers that spill.
  static constexpr bool kSmall = kDim == 64 && kExtras && !kForAmd;
  static constexpr int kResident = kInvariant ? 2 : kDecoding ? decoding_blocks(kDim) : kSmall ? 3 : 256 / kThreads;
  // At 256 features a warp has one strip and few keys, so that loading Q again would take a fifth of its time.
  static constexpr bool kHoldsQueries = kDim == 256 && !kDecoding && !kExtras && !kForAmd && !kRoomy;
  static constexpr int kPageRuns = kKeys / kPageMultiple;

  struct Shared {
    SmemTile<kRows, kDim> q;
    SmemTile<kKeys, kDim> k, v;
    Item item;
    alignas(32) uint32_t key_words[kDrops ? kKeys : 1], query_words[kDrops ? kRows : 1];  // of dropout
    Dropout::Words words_of_keys;
    int64_t page_offsets[2][2][kExtras ? kPageRuns : 1];  // of even and odd key blocks, in K and in V
  };

  // A paged call runs ahead of the kernels that check its bounds, and needs their verdict only for its output.
  TW_DEVICE static bool runs_ahead(const Parameters& call) { return kExtras && !kForAmd && call.layout.paged(); }

  TW_DEVICE ForwardBlock(const Parameters& call, Shared& shared) : call_(call), shared_(shared), item_(shared.item) {}

  TW_DEVICE void run() {
    const int row_count = (smaller(item_.sequence.queries - first_query(), tile_queries())) * heads();
    const MaskOf<kExtras> mask = call_.layout.template mask<kExtras>(item_.sequence);
    const Span queries{query_of(warp_row()), query_of(smaller(warp_row() + kWarpRows, row_count) - 1) + 1};
    const Span seen = warp_row() < row_count ? mask.keys_of(queries) : Span{0, 0};
    const Span keys = own_keys(mask, row_count);
    const char *const k = first_key(call_.k), *const v = first_key(call_.v);

    shared_.q.template start_copies<kThreads>(row_count, call_.layout.dim, [&](int row) {
      return call_.q.at(item_.sequence.batch, item_.sequence.query_begin + query_of(row), head_of(row));
    });
    if (paged()) {
      find_pages(keys.begin, mask.keys);
      __syncthreads();
    }
    if (keys.begin < keys.end) start_key_block<false>(k, keys.begin, mask.keys);
    if (const int row = threadIdx.x; drops() && row < kRows) {
      const Dropout& dropout = call_.layout.dropout;
      shared_.query_words[row] =
          dropout.query_words(item_.sequence.batch, item_.head)[item_.sequence.query_begin + query_of(row)];
      if (row == 0) shared_.words_of_keys = dropout.key_words(item_.sequence.batch, item_.key_head);
    }
    if (kDecoding && !kExtras && call_.in_step && keys.size() <= 4 * kKeys)
      prefetch(k, v, {keys.begin, smaller(keys.end, mask.keys)});
    RoundedStrips<1, kDim / kFragment> held_queries;
    if constexpr (kHoldsQueries) {
      finish_copies();
#pragma unroll
      for (int step = 0; step < kDim / kFragment; ++step) {
        const Mma::Operand operand = shared_.q.left(warp_row()).at(0, step);
#pragma unroll
        for (int word = 0; word < Lanes::kWords; ++word) held_queries.fragments[0][step][word] = operand[word];
      }
    }
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kKeys) {
      const bool busy = key < seen.end && key + kKeys > seen.begin;
      Strip<kKeys> scores[kStrips] = {};
      finish_copies();
      start_key_block<true>(v, key, mask.keys);
      if (const int row = threadIdx.x; drops() && row < kKeys)
        shared_.key_words[row] = shared_.words_of_keys[item_.sequence.key_begin + key + row];
      if (paged()) find_pages(key + kKeys, mask.keys);
      if constexpr (kHoldsQueries) {
        if (busy) warp_gemm<T, kDim>(scores, held_queries, shared_.k.right(0));
      } else {
        if (busy) warp_gemm<T, kDim>(scores, shared_.q.left(warp_row()), shared_.k.right(0));
      }
      finish_copies();
      if (key + kKeys < keys.end) start_key_block<false>(k, key + kKeys, mask.keys);
      if (busy) add_values(scores, mask, queries, key);
    }
    finish_copies();  // without keys, Q is still on its way
    if (runs_ahead(call_) && call_.partials.splits == 1) {
      pdl_wait();
      if (!*call_.bounds_valid) return;
    }
    store_output(row_count);
  }

 private:
  static constexpr int kStrips = larger(kRows / kFragment / (kThreads / kWarpLanes), 1);
  static constexpr int kWarpRows = kStrips * kFragment;

  TW_DEVICE static int warp_row() { return threadIdx.x / kWarpLanes * kWarpRows; }
  TW_DEVICE bool drops() const { return kDrops && call_.layout.dropout.on(); }
  TW_DEVICE bool paged() const { return kExtras && call_.layout.paged(); }
  TW_DEVICE int heads() const { return kDecoding ? call_.schedule.heads_per_item : 1; }
  TW_DEVICE int tile_queries() const { return kDecoding ? call_.schedule.tile.queries : kRows; }
  TW_DEVICE int first_query() const { return item_.block * tile_queries(); }
  TW_DEVICE int query_of(int row) const { return first_query() + row / heads(); }
  TW_DEVICE int head_of(int row) const { return item_.head + row % heads(); }

  TW_DEVICE Span own_keys(const MaskOf<kExtras>& mask, int row_count) const {
    if constexpr (kInvariant)
      return call_.layout.from_block_start(item_.sequence_index,
                                           mask.keys_of({first_query(), query_of(row_count - 1) + 1}), kKeys);
    const int share = kDecoding ? ceil_div(item_.partners, call_.partials.splits) : item_.partners;
    const int first = kDecoding ? blockIdx.y * share : 0;
    return {(item_.first_partner + first) * kKeys,
            (item_.first_partner + smaller(first + share, item_.partners)) * kKeys};
  }

  TW_DEVICE const char* first_key(const Heads& tensor) const {
    return tensor.at(item_.sequence.batch, item_.sequence.key_begin, item_.key_head);
  }

  // A short split would spend its time waiting for one block after another.
  TW_DEVICE void prefetch(const char* k, const char* v, Span keys) const {
    constexpr int kAcross = kDim * 2 / 64;
    const int byte = threadIdx.x % kAcross * 64;
    if (byte >= call_.layout.dim * 2) return;
#pragma unroll 1
    for (int key = keys.begin + threadIdx.x / kAcross; key < keys.end; key += kThreads / kAcross) {
      prefetch_to_l2(v + key * call_.v.row_stride + byte);
      if (key >= keys.begin + kKeys) prefetch_to_l2(k + key * call_.k.row_stride + byte);
    }
  }

  // For the key block that starts at `key`. In decoding the last warp has the least to do. A page that the checks will
  // refuse is replaced by one that exists.
  TW_DEVICE void find_pages(int key, int keys) {
    const int run = kThreads - 1 - recomputed(threadIdx.x), first = key + run * kPageMultiple;
    if (run >= kPageRuns || first >= keys) return;
    const Pages& pages = call_.layout.pages;
    const auto [given, row] = pages.place(item_.sequence_index, first);
    const int page = smaller<uint32_t>(given, pages.count - 1);
    auto& offsets = shared_.page_offsets[uint32_t(key) / kKeys % 2];
    offsets[0][run] = call_.k.offset(page, row, item_.key_head);
    offsets[1][run] = call_.v.offset(page, row, item_.key_head);
  }

  // `first` is where the sequence starts, unless it lies in pages.
  template <bool kOfValues>
  TW_DEVICE void start_key_block(const char* first, int key, int keys) {
    SmemTile<kKeys, kDim>& tile = kOfValues ? shared_.v : shared_.k;
    const Heads& tensor = kOfValues ? call_.v : call_.k;
    const int cols = kOfValues ? call_.layout.value_dim : call_.layout.dim;
    const int64_t stride = tensor.row_stride;
    if (paged()) {
      const int64_t* const offsets = shared_.page_offsets[uint32_t(key) / kKeys % 2][kOfValues];
      tile.template start_copies<kThreads>(keys - key, cols, [&](uint32_t row) {
        return tensor.data + offsets[row / kPageMultiple] + row % kPageMultiple * stride;
      });
    } else {
      first += key * stride;
      tile.template start_copies<kThreads>(keys - key, cols, [&](int row) {
        return first + (kInvariant ? larger(row, -key) : row) * stride;  // the first key stands in for those before it
      });
    }
  }

  TW_DEVICE void add_values(Strip<kKeys> (&scores)[kStrips], const MaskOf<kExtras>& mask, Span queries, int key) {
    if (!call_.scoring.plain() || !mask.shows_all(queries, {key, key + kKeys})) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const auto keys_of = [&](int row) {
          const int query = query_of((kExtras ? recomputed(warp_row()) : warp_row()) + strip * kFragment + row);
          return mask.keys_of({query, query + 1});
        };
        apply_inner(scores[strip], call_.scoring);
        hide_outside(scores[strip], keys_of, key, -INFINITY);
      }
    }
    RoundedStrips<kStrips, kKeys / kFragment> weights;
    PerRow rescale[kStrips];
    bool rescales = false;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      softmax_[strip].absorb(scores[strip], call_.scoring.outer, rescale[strip]);
      if (drops()) {
        // Summed after the drop, the weights would need their registers twice.
        for (float& total : softmax_[strip].total) total = __uint_as_float(recomputed(to_bits(total)));
        drop(scores[strip], call_.layout.dropout, shared_.query_words + warp_row() + strip * kFragment,
             shared_.key_words);
      }
      round_to_fragments<T>(scores[strip], weights.fragments[strip]);
#pragma unroll
      for (const float factor : rescale[strip]) rescales |= factor != 1;
    }
    if (rescales) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) scale_rows(accumulator_[strip], rescale[strip]);
    }
    warp_gemm<T, kKeys>(accumulator_, weights, shared_.v.template right<true>(0));
  }

  TW_DEVICE void store_output(int row_count) {
    const Layout& layout = call_.layout;
    const Partials& partials = call_.partials;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      PerRow factor, lse;
      softmax_[strip].finish(factor, lse);
      if (drops()) scale_all(factor, layout.dropout.scale);
      scale_rows(accumulator_[strip], factor);
#pragma unroll
      for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
        const int row = warp_row() + strip * kFragment + Lanes::row(own_row);
        if (row >= row_count) continue;
        const int batch = item_.sequence.batch, token = item_.sequence.query_begin + query_of(row);
        const int64_t statistic = layout.statistic_index(batch, token, head_of(row));
        if (kDecoding && partials.splits > 1) {
          const int64_t part = statistic * partials.splits + blockIdx.y;
          store_row<float>(accumulator_[strip], own_row,
                           reinterpret_cast<char*>(partials.out + part * layout.value_dim), layout.value_dim);
          if (Lanes::peer() == 0) partials.lse[part] = lse[own_row];
        } else {
          store_row<T>(accumulator_[strip], own_row, call_.out.at(batch, token, head_of(row)), layout.value_dim);
          if (call_.lse && Lanes::peer() == 0) call_.lse[statistic] = lse[own_row];
        }
      }
    }
  }

  const Parameters& call_;
  Shared& shared_;
  const Item& item_;
  RunningSoftmax<T> softmax_[kStrips];
  Strip<kDim> accumulator_[kStrips] = {};
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(Block::kThreads, Block::kResident) forward(const __grid_constant__ Parameters call) {
  auto& shared = block_shared<typename Block::Shared>();
  const bool ahead = Block::runs_ahead(call);
  if (call.in_step) pdl_launch_dependents();
  if (!ahead) pdl_wait();
  pdl_launch_dependents();
  const bool in_bounds = ahead && __syncthreads_and(call.layout.valid_from(threadIdx.x, Block::kThreads));
  if (threadIdx.x == 0) {
    const bool valid = ahead ? in_bounds : !call.bounds_valid || *call.bounds_valid;
    if (!valid || !call.schedule.template find<Block::kExtras>(call.layout, blockIdx.x, shared.item))
      shared.item = Item::end();
  }
  __syncthreads();
  if constexpr (Block::kInvariant) {
    if (!shared.item.is_end()) {
      call.schedule.for_each_run(call.layout, shared.item, [&](const Item& run) {
        __syncthreads();
        if (threadIdx.x == 0) shared.item = run;
        __syncthreads();
        Block(call, shared).run();
      });
    }
  } else if (!shared.item.is_end()) {
    Block(read_on_use(call), shared).run();
  }
  if (ahead) pdl_wait();  // in a block without an item too: the next kernel waits for this one alone
}

template <class Block, bool kRoomy = false>
void launch_blocks(const Parameters& call, const Plan& plan, Gpu& gpu) {
  static_assert(sizeof(typename Block::Shared) <= (kRoomy ? kRoomySharedBytes : kPortableSharedBytes));
  LaunchShape shape{dim3(plan.schedule.items, plan.splits), Block::kThreads, kBlockSharedBytes<typename Block::Shared>};
  shape.pdl = true;
  shape.beside_large_blocks = plan.kernel == Kernel::kDecoding;
  launch<forward<Block>>(gpu, shape, call);
}

}  // namespace

void launch_forward(const Forward& problem, const Plan& plan, const Partials& partials, const uint32_t* bounds_valid,
                    Gpu& gpu) {
  const Parameters call{ForwardParameters::of(problem, plan, bounds_valid), partials, problem.in_step};
  with_type_and_extras(problem.layout, [&]<class T, bool kExtras>() {
    with_constant<64, 128, 256>(plan.dims.keys, [&]<int kDim>() {
      if constexpr (!kForAmd) {
        constexpr int kUsual = decoding_tile(kDim, false).keys,
                      kOnHopper = kDim == 128 ? hopper_forward_keys(kDim) : kUsual;
        if (problem.layout.invariant && plan.kernel == Kernel::kDecoding) {
          return plan.schedule.tile.keys == kUsual
                     ? launch_blocks<ForwardBlock<T, kDim, true, true, false, kUsual>>(call, plan, gpu)
                     : launch_blocks<ForwardBlock<T, kDim, true, true, false, kOnHopper>>(call, plan, gpu);
        }
      }
      with_constant<false, true>(plan.kernel == Kernel::kDecoding, [&]<bool kDecoding>() {
        with_room<!kDecoding && has_roomy_forward(kDim, kExtras)>(plan, [&]<bool kRoomy>() {
          launch_blocks<ForwardBlock<T, kDim, kDecoding, kExtras, kRoomy>, kRoomy>(call, plan, gpu);
        });
      });
    });
  });
}

}  // namespace tilewright::attention
