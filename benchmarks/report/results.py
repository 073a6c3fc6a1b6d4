"""Reads the committed results, and the stated baselines of peers from other runs."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..harness import Row

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results"


@dataclass(frozen=True)
class Comparison:
    """One case beside one peer."""

    case: str
    us: float
    peer: str
    peer_us: float
    stated: bool = False  # the peer's time is from another run

    @property
    def speed_up(self) -> float:
        return self.peer_us / self.us

    @property
    def label(self) -> str:
        return f"{self.peer} (stated baseline)" if self.stated else self.peer


def read(machine: str, name: str) -> dict[str, Any]:
    return json.loads((RESULTS / machine / f"{name}.json").read_text())


def load(machine: str, family: str) -> list[Row]:
    return read(machine, family)["results"]


def families(machine: str) -> list[str]:
    """The files that hold timed cases."""
    return [path.stem for path in sorted((RESULTS / machine).glob("*.json")) if "results" in read(machine, path.stem)]


def hardware(machine: str, *names: str) -> str:
    """A sentence on what ran these files."""
    runs = (read(machine, name) for name in names)
    described = dict.fromkeys(f"{run.get('gpu') or run['cpu']}, with torch {run['torch']}" for run in runs)
    return f"Measured on {'; and on '.join(described)}.\n"


def split_sweep(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    sweep = [row for row in rows if "/sweep-" in row["case"]]
    return [row for row in rows if row not in sweep], sweep


def square_sweep(family: str) -> dict[str, dict[int, Row]]:
    """The cases `<family>/sweep-<operation>/<size>x<size>`, by operation and rising size."""
    sweep: dict[str, dict[int, Row]] = {}
    for row in split_sweep(load("h100", family))[1]:
        _, operation, shape = row["case"].split("/")
        height, width = map(int, shape.split("x"))
        if height == width:
            sweep.setdefault(operation.removeprefix("sweep-"), {})[height] = row
    return {operation: dict(sorted(rows.items())) for operation, rows in sweep.items()}


def comparisons(machine: str, family: str) -> list[Comparison]:
    """Each case beside each peer of its run, and then beside the stated baselines, which are an H100's."""
    rows = {row["case"]: row for row in load(machine, family)}
    timed = [Comparison(case, row["us"], *peer) for case, row in rows.items() for peer in row["peers"].items()]
    lines = csv.DictReader(Path(__file__).with_name("stated_baselines.csv").read_text().splitlines())
    return timed + [
        Comparison(line["case"], rows[line["case"]]["us"], line["peer"], float(line["us"]), stated=True)
        for line in lines
        if machine == "h100" and line["case"] in rows
    ]
