"""The tables of attention, and the picture of its tile order."""

import json
from typing import Any

import torch

from tilewright._explain.plans import host_module

from ..attention import SCHEDULES
from ..harness import Row
from .pages import ROOT, cpu_table, load, markdown, split_sweep, with_tables

PAGE = ROOT / "docs/attention-performance.md"


def name_of(row: Row) -> str:
    return row["case"].split("/")[1]


def pass_table(rows: list[Row], peers: list[str]) -> str:
    def cells(row: Row) -> list[str]:
        times = (f"{row['peers'][peer]:,.0f}" if peer in row["peers"] else "" for peer in peers)
        ours = [f"{row['us']:,.0f}", f"{row['limit_us'] / row['us']:.0%}", f"{row['peak_bytes'] / 1e6:.0f}"]
        return [name_of(row), *ours, *times]

    return markdown(["Case", "tilewright", "Of the limit", "Extra MB", *peers], list(map(cells, rows)))


def schedule_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        times = row["variants"]
        cost = round(100 * (times["planned"] / times["no tickets"] - 1), 1)
        return [name_of(row), *(f"{times[name]:,.0f}" for name in SCHEDULES), f"{cost:+.1f}%"]

    return markdown(["Case", *SCHEDULES, "Cost of tickets"], list(map(cells, rows)))


def traffic_table() -> str:
    traffic = json.loads((ROOT / "benchmarks/results/h100/attention-traffic.json").read_text())["traffic"]
    lines = [
        [case, *(f"{one['dram_bytes'] / 1e9:.1f} GB, {one['l2_hit_percent']:.0f}%" for one in readings.values())]
        for case, readings in traffic.items()
    ]
    return markdown(["Case", *SCHEDULES], lines)


def sweep_table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        return f"{row['us']:,.0f} ({row['limit_us'] / row['us']:.0%}, {row['peers']['torch flash'] / row['us']:.1f}x)"

    pairs = zip(rows[::2], rows[1::2], strict=True)
    lines = [[" ".join(forward["shape"].split()[1:3]), cell(forward), cell(backward)] for forward, backward in pairs]
    return markdown(["Shape", "Forward", "Backward"], lines)


def decoding_table(rows: list[Row]) -> str:
    peers = ["cuDNN", "torch flash"]

    def cells(row: Row) -> list[str]:
        ours = [f"{row['us']:,.1f}", f"{row['us'] / row['limit_us']:.2f}"]
        return [row["shape"].removeprefix("bf16 "), *ours, *(f"{row['peers'][peer]:,.1f}" for peer in peers)]

    return markdown(["Shape", "tilewright", "Times the limit", *peers], list(map(cells, rows)))


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "attention"))
    forward, backward = workloads[::2], workloads[1::2]
    tables = {
        "shapes": markdown(["Case", "Shape"], [[name_of(row), row["shape"]] for row in forward]),
        "forward": pass_table(forward, ["cuDNN", "torch flash"]),
        "backward": pass_table(backward, ["cuDNN", "torch flash", "torch flash, deterministic"]),
        "schedules": schedule_table(backward),
        "traffic": traffic_table(),
        "decoding": decoding_table(load("h100", "decoding")),
        "sweep": sweep_table(sweep),
        "cpu": cpu_table(load("cpu", "attention"), "torch flash"),
    }
    return with_tables(PAGE, tables)


def timed_tiles(blocks: int, left: int, descending: bool) -> list[tuple[int, int, int, int]]:
    """Query block, key block, ticket and the step at which it is added, if all key blocks start together."""
    host: Any = host_module()
    sizes = (1, blocks, blocks, 1, 1, 8, 1, blocks, blocks)
    layout = host.attention.Layout(host.DType.bfloat16, sizes, True, (left, -1), [], [], [])
    tiles, last_added = [], [0] * blocks
    for _, _, key, steps in host.attention.Schedule((1, 1), True, 1, 1, 0, descending).items(layout):
        time = 0
        for query, ticket, _ in steps:
            time = last_added[query] = max(time, last_added[query]) + 1
            tiles.append((query, key, ticket, time))
    return tiles


def draw_chart() -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    blocks = 8
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    panels = [(mask, left, order) for mask, left in (("Causal", -1), ("Window", 2)) for order in (False, True)]
    for axes, (mask, left, descending) in zip(figure.subplots(1, 4, sharey=True), panels, strict=True):
        times = torch.full((blocks, blocks), torch.nan)
        for query, key, ticket, time in timed_tiles(blocks, left, descending):
            times[query, key] = time
            axes.text(key, query, str(ticket), ha="center", va="center", color="white" if time > 9 else "black")
        image = axes.imshow(times, cmap="Blues", vmin=-1, vmax=2 * blocks)
        title = f"{mask}, {'descending' if descending else 'ascending'}: {times.nan_to_num().max():.0f} steps"
        axes.set(title=title, xlabel="key block", xticks=range(blocks), yticks=range(blocks))
        axes.title.set_fontsize(10)
    figure.axes[0].set_ylabel("query block")
    figure.colorbar(image, ax=figure.axes, label="step of the addition", shrink=0.8, ticks=[1, 5, 10, 15])
    figure.savefig(ROOT / "docs/attention-order.png", dpi=100)
