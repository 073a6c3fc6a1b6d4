"""Causal attention over a grid of lengths, head sizes and grouped heads, beside torch's back ends. Needs a GPU."""

import argparse
import json
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from . import harness
from .attention import Tensors, Workload
from .graphs import GraphTimer
from .harness import Case, Row

LENGTHS = (128, 256, 512, 1024, 2048, 4096)
DIMS = (64, 72, 80, 96, 128, 192, 256)
GROUPS = (1, 2, 4, 8)
TOKENS, HEADS = 16384, 16


def measure(length: int, dim: int, group: int, device: torch.device) -> Row:
    workload = Workload(TOKENS // length, length, (HEADS, HEADS // group), dim)
    row: Row = {"length": length, "dim": dim, "group": group}
    torch.cuda.empty_cache()  # a capture cannot take memory back from the cache
    for mode, backward in (("fwd", False), ("bwd", True)):
        timer = GraphTimer(1, rotates=False, most_calls=1 if backward else 3)
        with torch.cuda.stream(timer.stream):  # a backward pass is captured on the stream of its forward pass
            tensors = Tensors(workload, device, backward)
            forwards: dict[str, Callable[[], Tensor]] = {
                "ours": tensors.output,
                "torch flash": tensors.flash,
                "cuDNN": tensors.sdpa(SDPBackend.CUDNN_ATTENTION),
            }
            runs = {who: tensors.timed(forward, backward) for who, forward in forwards.items()}
            harness.check(str(workload), Case(runs["ours"], {"torch flash": runs["torch flash"]}, "bf16", 0, 0, ""))
            for who, run in runs.items():
                timer.add(who, run, [()])
            row[mode] = {who: round(us, 1) for who, us in timer.median_microseconds(rounds=3).items()}
    return row


def speed_up(times: dict[str, float]) -> float:
    return min(us for who, us in times.items() if who != "ours") / times["ours"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention_shapes", description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for attention-shapes.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use, and there is none")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    cells = []
    for dim, group, length in product(DIMS, GROUPS, LENGTHS):
        cells.append(cell := measure(length, dim, group, torch.device("cuda")))
        forward, backward = speed_up(cell["fwd"]), speed_up(cell["bwd"])
        print(f"D={dim:<4}group={group} S={length:<5} forward {forward:.2f}x, backward {backward:.2f}x", flush=True)
    if args.out:
        report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cells": cells}
        (args.out / "attention-shapes.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
