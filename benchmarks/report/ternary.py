"""The tables of the ternary GEMMs."""

from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep
from .tables import MEMORY, case_table, cpu_table, peer_times, times

PAGE = PERFORMANCE / "ternary.md"


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "ternary"))
    mat_vecs = [row for row in workloads if "tile 16" in row.get("variants", {})]
    tiles = [name for name in mat_vecs[0]["variants"] if name.startswith("tile")]
    ours, variants = times("tilewright", "Limit"), times("no dependent launch", "unfused", "portable")
    blocks = {
        "hardware": hardware("h100", "ternary"),
        "h100": case_table(workloads, ours | variants | peer_times(workloads) | MEMORY),
        "tiles": case_table(mat_vecs, {"Chosen": lambda row: row["shape"].split(", ")[1], **times(*tiles)}),
        "sweep": case_table(sweep, ours | peer_times(sweep)),
        "cpu_hardware": hardware("cpu", "ternary"),
        "cpu": cpu_table(load("cpu", "ternary")),
    }
    return filled(PAGE, blocks)
