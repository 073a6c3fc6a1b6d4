"""The tables of the mixture-of-experts operators."""

from ..harness import Row, fastest_peer
from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep
from .tables import cpu_table, markdown

PAGE = PERFORMANCE / "moe.md"


def name_of(row: Row) -> str:
    return row["case"].removeprefix("moe/").removeprefix("sweep-")


def time_table(rows: list[Row], peer: str) -> str:
    def cells(row: Row) -> list[str]:
        ours = [f"{row['us']:,.0f}", f"{row['limit_us'] / row['us']:.0%}"]
        return [name_of(row), row["shape"].removeprefix("bf16 "), *ours, f"{fastest_peer(row)[1]:,.0f}"]

    return markdown(["Case", "Shape", "tilewright", "Of the limit", peer], list(map(cells, rows)))


def memory_table(rows: list[Row], peer: str) -> str:
    keys = ["peak_bytes", "peer_peak_bytes", "kept_bytes", "peer_kept_bytes"]
    lines = [[name_of(row), *(f"{row[key] / 1e6:,.0f}" for key in keys)] for row in rows if keys[-1] in row]
    return markdown(["Case", "Peak", f"Peak, {peer}", "Kept", f"Kept, {peer}"], lines)


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "moe"))
    fp8 = [row for row in workloads if "/fp8/" in row["case"]]
    blockwise = [row for row in workloads if "/blockwise/" in row["case"]]
    layers = [row for row in workloads if row not in fp8 + blockwise]
    blocks = {
        "hardware": hardware("h100", "moe"),
        "layers": time_table(layers, "transformers"),
        "memory": memory_table(layers, "transformers"),
        "blockwise": time_table(blockwise, "tilewright in bf16"),
        "blockwise_memory": memory_table(blockwise, "bf16"),
        "fp8": time_table(fp8, "`torch._grouped_mm` in bf16"),
        "sweep": time_table(sweep, "transformers"),
        "cpu_hardware": hardware("cpu", "moe"),
        "cpu": cpu_table(load("cpu", "moe")),
    }
    return filled(PAGE, blocks)
