"""The tables of whole models, and of the delta rule."""

from ..harness import Row
from .pages import PERFORMANCE, filled
from .results import hardware, load
from .tables import MEMORY, Columns, case_table, markdown, peer_times, times

PAGE = PERFORMANCE / "generation.md"


def tokens_a_second(row: Row) -> str:
    """A case's name ends in its sequences, or in its prompt's tokens."""
    return f"{1e6 * int(row['case'].rpartition('/')[2]) / row['us']:,.0f}"


def rendered_page() -> str:
    models, delta = load("h100", "generation"), load("h100", "delta")
    loading = {
        row["case"].split("/")[1]: [
            *(f"{row[name] / 1e9:.2f}" for name in ("file_bytes", "host_bytes", "device_bytes")),
            *(f"{row[name]:.1f}" for name in ("load_seconds", "first_token_seconds")),
        ]
        for row in models
    }
    header = ["Model", "File, GB", "Host, GB", "Device, GB", "Seconds to load", "And to a first token"]
    rate: Columns = {"Tokens a second": tokens_a_second}
    blocks = {
        "hardware": hardware("h100", "generation", "delta"),
        "models": case_table(models, rate | times("tilewright", "Limit", "sampling") | peer_times(models)),
        "loading": markdown(header, [[name, *cells] for name, cells in loading.items()]),
        "delta": case_table(delta, times("tilewright", "Limit") | peer_times(delta) | MEMORY),
    }
    return filled(PAGE, blocks)
