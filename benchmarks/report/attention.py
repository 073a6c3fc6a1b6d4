"""The tables and the heat map of attention."""

from statistics import geometric_mean
from typing import Any

from ..attention_shapes import DIMS, GROUPS, LENGTHS, speed_up
from ..harness import Row, fastest_peer
from .charts import Chart
from .pages import PERFORMANCE, filled
from .results import hardware, load, read, split_sweep
from .tables import cpu_table, escaped, factor, markdown, microseconds, stated_table

PAGE = PERFORMANCE / "attention.md"
PASSES = {"fwd": "Forward", "bwd": "Backward"}
# From one run on an H200, in microseconds: tilewright 0.1.0, and FlashAttention-4 (beta 43).
BESIDE_FLASH_ATTENTION_4 = {
    "causal-8k/fwd": (757, 779),
    "causal-8k/bwd": (2260, 2418),
    "d256-4k/fwd": (593, 563),
    "d256-4k/bwd": (2695, 3999),
    "mla/fwd": (701, 498),
    "mla/bwd": (3150, 2463),
}


def name_of(row: Row) -> str:
    return row["case"].split("/")[1]


def of_pass(rows: list[Row], name: str) -> list[Row]:
    return [row for row in rows if row["case"].endswith(f"/{name}")]


def pass_table(rows: list[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers"]))

    def cells(row: Row) -> list[str]:
        times = (f"{row['peers'][peer]:,.0f}" if peer in row["peers"] else "" for peer in peers)
        ours = [f"{row['us']:,.0f}", f"{row['limit_us'] / row['us']:.0%}", f"{row['peak_bytes'] / 1e6:.0f}"]
        return [name_of(row), *ours, *times]

    return markdown(["Case", "tilewright", "Of the limit", "Extra MB", *peers], list(map(cells, rows)))


def schedule_table(rows: list[Row]) -> str:
    schedules = list(rows[0]["variants"])

    def cells(row: Row) -> list[str]:
        times = row["variants"]
        cost = round(100 * (times["planned"] / times["no semaphore"] - 1), 1)
        return [name_of(row), *(f"{times[name]:,.0f}" for name in schedules), f"{cost:+.1f}%"]

    return markdown(["Case", *schedules, "Cost of the semaphore"], list(map(cells, rows)))


def traffic_table() -> str:
    traffic = read("h100", "attention-traffic")["traffic"]
    lines = [
        [case, *(f"{one['dram_bytes'] / 1e9:.1f} GB, {one['l2_hit_percent']:.0f}%" for one in readings.values())]
        for case, readings in traffic.items()
    ]
    return markdown(["Case", *next(iter(traffic.values()))], lines)


def sweep_table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        return f"{row['us']:,.0f} ({row['limit_us'] / row['us']:.0%}, {row['peers']['torch flash'] / row['us']:.1f}x)"

    pairs = zip(of_pass(rows, "fwd"), of_pass(rows, "bwd"), strict=True)
    lines = [[" ".join(forward["shape"].split()[1:3]), cell(forward), cell(backward)] for forward, backward in pairs]
    return markdown(["Shape", "Forward", "Backward"], lines)


def decoding_table(rows: list[Row]) -> str:
    peers = ["cuDNN", "torch flash"]

    def cells(row: Row) -> list[str]:
        ours = [f"{row['us']:,.1f}", f"{row['us'] / row['limit_us']:.2f}"]
        return [row["shape"].removeprefix("bf16 "), *ours, *(f"{row['peers'][peer]:,.1f}" for peer in peers)]

    return markdown(["Shape", "tilewright", "Times the limit", *peers], list(map(cells, rows)))


def forms_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        peer, peer_us = fastest_peer(row)
        ours = [microseconds(row["us"]), f"{row['limit_us'] / row['us']:.0%}"]
        return [row["case"].split("/", 1)[1], row["shape"], *ours, escaped(peer), factor(peer_us / row["us"])]

    return markdown(["Case", "Shape", "tilewright", "Of the limit", "Beside", "Speed-up"], list(map(cells, rows)))


def flash_attention_4_table() -> str:
    now = {row["case"]: row["us"] for family in ("attention", "masks") for row in load("h100", family)}
    lines = [
        [case, *(f"{us:,.0f}" for us in (now[f"attention/{case}"], *stated))]
        for case, stated in BESIDE_FLASH_ATTENTION_4.items()
    ]
    return markdown(["Case", "tilewright, H100", "tilewright 0.1.0, H200", "FlashAttention-4, H200"], lines)


def speed_ups() -> dict[str, list[list[float]]]:
    """For each pass, a row for each head size and group, and a column for each length."""
    cells = {(cell["dim"], cell["group"], cell["length"]): cell for cell in read("h100", "attention-shapes")["cells"]}
    return {
        title: [[speed_up(cells[dim, group, length][mode]) for length in LENGTHS] for dim in DIMS for group in GROUPS]
        for mode, title in PASSES.items()
    }


def grid_table() -> str:
    def cells(title: str, values: list[float]) -> list[str]:
        losses = [str(sum(value < bound for value in values)) for bound in (1, 0.9)]
        return [title, str(len(values)), *losses, *map(factor, (min(values), geometric_mean(values), max(values)))]

    lines = [cells(title, [value for row in rows for value in row]) for title, rows in speed_ups().items()]
    return markdown(["Pass", "Cells", "Slower in", "Under 0.9x", "Worst", "Geometric mean", "Best"], lines)


def draw(figure: Any, data: dict[str, list[list[float]]]) -> None:
    from matplotlib.colors import LogNorm  # only drawing needs it

    figure.set_size_inches(9, 8)
    for axes, (title, rows) in zip(figure.subplots(1, 2, sharey=True), data.items(), strict=True):
        axes.imshow(rows, cmap="RdBu", norm=LogNorm(1 / 2.5, 2.5), aspect="auto")
        for y, row in enumerate(rows):
            for x, value in enumerate(row):
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", color="white" if value > 1.6 else "black")
        axes.set_xticks(range(len(LENGTHS)), list(map(str, LENGTHS)))
        axes.set_yticks(range(len(rows)), [f"D = {dim}, group of {group}" for dim in DIMS for group in GROUPS])
        axes.set(title=f"{title}: speed-up over the fastest peer", xlabel="Tokens in a sequence")


def chart() -> Chart:
    return Chart(PERFORMANCE / "attention.png", speed_ups(), draw)


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "attention"))
    forward, backward = of_pass(workloads, "fwd"), of_pass(workloads, "bwd")
    blocks = {
        "shapes": markdown(["Case", "Shape"], [[name_of(row), row["shape"]] for row in forward]),
        "hardware": hardware("h100", "attention", "decoding", "masks", "attention-shapes", "attention-traffic"),
        "grid": grid_table(),
        "flash_attention_4": flash_attention_4_table(),
        "forward": pass_table(forward),
        "backward": pass_table(backward),
        "stated": stated_table("attention"),
        "schedules": schedule_table([row for row in backward if "variants" in row]),
        "traffic": traffic_table(),
        "decoding": decoding_table(load("h100", "decoding")),
        "forms": forms_table(load("h100", "masks")),
        "sweep": sweep_table(sweep),
        "cpu_hardware": hardware("cpu", "attention"),
        "cpu": cpu_table(load("cpu", "attention")),
    }
    return filled(PAGE, blocks)
