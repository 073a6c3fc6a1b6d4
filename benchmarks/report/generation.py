"""The tables of whole models, and of the delta rule."""

from typing import Any

from ..harness import Row
from .charts import Chart
from .pages import PERFORMANCE, filled
from .results import hardware, load
from .tables import MEMORY, Columns, case_table, markdown, peer_times, times

PAGE = PERFORMANCE / "generation.md"


def tokens_a_second(row: Row) -> str:
    """A case's name ends in its sequences, or in its prompt's tokens."""
    return f"{1e6 * int(row['case'].rpartition('/')[2]) / row['us']:,.0f}"


def draw(figure: Any, data: dict[str, dict[str, float]]) -> None:
    figure.set_size_inches(10, 3.4)
    stages, contexts = figure.subplots(1, 2)
    stages.bar_label(stages.barh(list(data["stages"]), list(data["stages"].values())), fmt="{:,.0f}", padding=3)
    stages.invert_yaxis()
    stages.margins(x=0.15)
    stages.set(title="Where a token's time goes", xlabel="Microseconds")
    lengths, rates = [int(length) for length in data["contexts"]], [1e6 / time for time in data["contexts"].values()]
    contexts.semilogx(lengths, rates, marker="o")
    for length, rate in zip(lengths, rates, strict=True):
        contexts.annotate(f"{rate:.0f}", (length, rate), xytext=(0, 6), textcoords="offset points", ha="center")
    contexts.minorticks_off()
    contexts.set_xticks(lengths, [str(length) if length < 1024 else f"{length // 1024}K" for length in lengths])
    contexts.set(title="Tokens a second", xlabel="Tokens in the context", ylim=(0, 1.15 * max(rates)))


def chart() -> Chart:
    (row,) = (row for row in load("h100", "generation") if "stages" in row)
    return Chart(PERFORMANCE / "generation.png", {name: row[name] for name in ("stages", "contexts")}, draw)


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
    portable: Columns = {
        "Its tokens a second": lambda row: f"{1e6 / row['variants']['sm_80']:,.0f}" if "variants" in row else ""
    }
    blocks = {
        "hardware": hardware("h100", "generation", "delta"),
        "models": case_table(
            models, rate | times("tilewright", "Limit", "sampling", "sm_80") | portable | peer_times(models)
        ),
        "loading": markdown(header, [[name, *cells] for name, cells in loading.items()]),
        "delta": case_table(delta, times("tilewright", "Limit") | peer_times(delta) | MEMORY),
    }
    return filled(PAGE, blocks)
