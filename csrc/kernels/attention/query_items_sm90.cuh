// The producers of Hopper's kernels whose item is a query block: one thread claims items, and one each loads K and V.
#pragma once

#include "kernels/attention/schedule.h"
#include "kernels/attention/tiles_sm90.cuh"
#include "tile/tile_scheduler_sm90.cuh"

namespace tilewright::attention {

// Claims the first `items` of the schedule.
template <bool kExtras>
TW_DEVICE void send_query_items(const Layout& layout, const Schedule& schedule, uint32_t items, uint32_t* claimed,
                                WorkQueue<Item>& queue) {
  TileScheduler<Item> scheduler(queue, 1, blockIdx.x, gridDim.x, claimed);
  int lookahead = 0;
  for (uint32_t number; (number = scheduler.claim(lookahead)) < items;) {
    Item item;
    if (!schedule.template find<kExtras>(layout, number, item)) continue;
    schedule.template for_each_run<kExtras>(layout, item, [&](Item run) {
      if (run.partners == 0) {  // one block of hidden zeros gives the right result
        run.partners = 1;
        run.sequence.keys = 0;
      }
      scheduler.send(run);
      // Claiming an item and fetching its queries takes as long as a few steps. But near the end, a block that claimed
      // far ahead would finish last.
      lookahead = items - number > 4 * gridDim.x ? 2 / run.partners : 0;
    });
  }
  scheduler.send(Item::end());
}

template <bool kExtras, int kKeys, int kCols, int kStages>
TW_DEVICE void load_key_blocks(const Layout& layout, const HeadsMap<kKeys>& map,
                               SharedTile<kKeys, kCols> (&tiles)[kStages], Pipeline<kStages>& pipeline,
                               WorkQueue<Item>& queue) {
  PipelineState in_queue, at;
  for (Item item; !(item = queue.template receive<false>(in_queue)).is_end();) {
#pragma unroll 1
    for (int step = 0; step < item.partners; ++step, at.advance(kStages)) {
      const HeadRows rows = key_rows(item.sequence, item.key_head, (item.first_partner + step) * kKeys);
      Barrier& loaded = pipeline.begin_loads(at, tiles[0].kBytes);
      if (kExtras && layout.paged()) {
        map.load_pages(tiles[at.stage], layout.pages, item.sequence_index, rows, loaded);
      } else {
        map.load(tiles[at.stage], rows, loaded);
      }
    }
  }
}

}  // namespace tilewright::attention
