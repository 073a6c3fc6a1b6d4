"""The picture of the order in which attention's backward pass adds its tiles, from the real scheduler."""

from typing import Any

import torch

from tilewright._info import host_module

from .charts import Chart
from .results import ROOT

BLOCKS = 8
Tile = tuple[int, int, int, int]


def timed_tiles(left: int, descending: bool) -> list[Tile]:
    """Query block, key block, its place in the order and the step at which it adds, if all start together."""
    host: Any = host_module()
    sizes = (1, BLOCKS, BLOCKS, 1, 1, 8, 1, BLOCKS, BLOCKS)
    layout = host.attention.Layout(sizes, True, (left, -1), [], [], [], False)
    tiles, last_added = [], [0] * BLOCKS
    for _, _, key, steps in host.attention.Schedule((1, 1), True, 1, 1, 0, descending).items(layout):
        time = 0
        for query, order, _ in steps:
            time = last_added[query] = max(time, last_added[query]) + 1
            tiles.append((query, key, order, time))
    return tiles


def draw(figure: Any, panels: dict[str, list[Tile]]) -> None:
    figure.set_size_inches(11, 3.3)
    for axes, (title, tiles) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        times = torch.full((BLOCKS, BLOCKS), torch.nan)
        for query, key, order, time in tiles:
            times[query, key] = time
            axes.text(key, query, str(order), ha="center", va="center", color="white" if time > 9 else "black")
        image = axes.imshow(times, cmap="Blues", vmin=-1, vmax=2 * BLOCKS)
        axes.set(xlabel="key block", xticks=range(BLOCKS), yticks=range(BLOCKS))
        axes.set_title(f"{title}: {times.nan_to_num().max():.0f} steps", fontsize=10)
    figure.axes[0].set_ylabel("query block")
    figure.colorbar(image, ax=figure.axes, label="step of the addition", shrink=0.8, ticks=[1, 5, 10, 15])


def chart() -> Chart:
    panels = {
        f"{mask}, {order}": timed_tiles(left, order == "descending")
        for mask, left in (("Causal", -1), ("Window", 2))
        for order in ("ascending", "descending")
    }
    return Chart(ROOT / "docs/kernels/attention-order.png", panels, draw)
