"""Steps through the sizes between the benchmarks' rows, and to ten times a size. Needs a GPU."""

import argparse
import json
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from .. import harness
from ..graphs import GraphTimer
from ..harness import Row
from .axes import Axis, fine_axes, tenfold_axes
from .verdicts import cliffs, growth

SMALLEST_ROTATED_BYTES = 4 * 10**6  # smaller inputs are in L2 in a model too


def measure(axis: Axis, size: int, device: torch.device) -> Row:
    torch.cuda.empty_cache()  # a capture cannot take memory back from the cache
    with device:
        work = axis.work(size)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = sum(tensor.nbytes for tensor in tree_leaves(work.call(*work.arguments)))
    peak_bytes = torch.cuda.max_memory_allocated() - before
    bytes_moved = work.bytes_moved or result_bytes + sum(tensor.nbytes for tensor in work.arguments)
    limit_us = harness.limit_us(device, bytes_moved, work.flops, work.precision)

    timer = GraphTimer(
        bytes_moved, rotates=bytes_moved >= SMALLEST_ROTATED_BYTES, most_calls=int(200 / (limit_us + 10))
    )
    copies = [[tensor.clone() for tensor in work.arguments] for _ in range(timer.slots - 1)]
    timer.add("ours", work.call, [work.arguments, *copies])
    us = timer.median_microseconds(rounds=3)["ours"]
    return {"size": size, "us": round(us, 2), "limit_us": round(limit_us, 2), "peak_bytes": peak_bytes}


def sweep(axis: Axis, device: torch.device) -> list[Row]:
    points = {size: measure(axis, size, device) for size in dict.fromkeys(axis.sizes)}
    return [points[size] for size in axis.sizes]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for sweeps.json")
    parser.add_argument("--match", default="", type=re.compile, metavar="REGEX", help="run only the axes that match")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use, and there is none")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    harness.wait_for_compiled_kernels()
    device, fine, tenfold = torch.device("cuda"), {}, {}
    torch.manual_seed(0)
    for axis in filter(lambda axis: args.match.search(axis.name), fine_axes()):
        fine[axis.name] = points = sweep(axis, device)
        found = [f"{slow['size']} is {ratio:.2f}x {fast['size']}" for slow, fast, ratio in cliffs(points)]
        print(f"{axis.name:48}{'; '.join(found) or 'no cliff'}", flush=True)
    for axis in filter(lambda axis: args.match.search(axis.name), tenfold_axes()):
        tenfold[axis.name] = points = sweep(axis, device)
        time, memory, good = growth(*points)
        print(f"{axis.name:48}ten times: {time:.1f}x the time, {memory:.1f}x the memory{'' if good else ', TOO MUCH'}")
    if args.out:
        report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "fine": fine, "tenfold": tenfold}
        (args.out / "sweeps.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
