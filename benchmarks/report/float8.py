"""The tables of FP8 training."""

import statistics
from typing import Any

from ..harness import Row
from .charts import Chart
from .pages import PERFORMANCE, filled
from .results import hardware, load, read
from .tables import markdown

PAGE = PERFORMANCE / "float8.md"
STEPS_A_POINT = 10  # of a loss curve


def speed_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        bf16 = row["peers"]["bf16"]
        recipes = [f"{us / 1000:.2f} ({bf16 / us:.2f}x)" for us in row["variants"].values()]
        return [row["shape"], f"{bf16 / 1000:.2f}", *recipes]

    return markdown(["Shape", "bf16", *rows[0]["variants"]], list(map(cells, rows)))


def memory_table(rows: list[Row]) -> str:
    lines = [[row["shape"], *(f"{row[key] / 1e6:,.0f}" for key in ("peer_peak_bytes", "peak_bytes"))] for row in rows]
    return markdown(["Shape", "bf16", "delayed"], lines)


def final_loss(curve: list[float]) -> float:
    """Over the last tenth of the steps."""
    return statistics.mean(curve[-len(curve) // 10 :])


def loss_table(curves: dict[str, list[list[float]]]) -> str:
    finals = {name: list(map(final_loss, of_seeds)) for name, of_seeds in curves.items()}

    def cells(name: str) -> list[str]:
        mean, baseline = statistics.mean(finals[name]), statistics.mean(finals["bf16"])
        each = [f"{loss / other - 1:+.1%}" for loss, other in zip(finals[name], finals["bf16"], strict=True)]
        return [
            name,
            f"{mean:.4f}",
            *(["", ""] if name == "bf16" else [f"{mean / baseline - 1:+.1%}", ", ".join(each)]),
        ]

    return markdown(["Recipe", "Final loss", "Against bf16", "By seed"], list(map(cells, finals)))


def draw(figure: Any, curves: dict[str, list[list[float]]]) -> None:
    figure.set_size_inches(9, 3.2)
    for axes, shown, title in zip(figure.subplots(1, 2), (1, 5), ("All steps", "The last fifth"), strict=True):
        for index, (name, of_seeds) in enumerate(curves.items()):
            for seed, curve in enumerate(of_seeds):
                points = range(len(curve) - len(curve) // shown, len(curve))
                steps, label = [STEPS_A_POINT * (point + 1) for point in points], None if seed else name
                axes.plot(steps, curve[points.start :], color=f"C{index}", linewidth=1, label=label)
        axes.set(title=title, xlabel="Step", ylabel="Training loss")
    axes.legend()


def chart() -> Chart:
    return Chart(PERFORMANCE / "float8.png", read("h100", "float8-loss-moe")["losses"], draw)


def rendered_page() -> str:
    rows = load("h100", "float8")
    blocks = {
        "hardware": hardware("h100", "float8", "float8-loss-llama", "float8-loss-moe"),
        "speed": speed_table(rows),
        "memory": memory_table(rows),
        **{f"{model}_loss": loss_table(read("h100", f"float8-loss-{model}")["losses"]) for model in ("llama", "moe")},
    }
    return filled(PAGE, blocks)
