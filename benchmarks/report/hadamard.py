"""The tables of the norms and transforms."""

from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep
from .tables import MEMORY, case_table, cpu_table, peer_times, times

PAGE = PERFORMANCE / "hadamard.md"


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "hadamard"))
    ours = times("tilewright", "Limit")
    blocks = {
        "hardware": hardware("h100", "hadamard"),
        "h100": case_table(workloads, ours | times("no dependent launch", "unfused") | peer_times(workloads) | MEMORY),
        "sweep": case_table(sweep, ours | peer_times(sweep)),
        "cpu_hardware": hardware("cpu", "hadamard"),
        "cpu": cpu_table(load("cpu", "hadamard")),
    }
    return filled(PAGE, blocks)
