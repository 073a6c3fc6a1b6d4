"""Runs the benchmarks, prints a table and writes <family>.json."""

import argparse
import json
import platform
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import (
    attention,
    decoding,
    delta,
    float8,
    fp8,
    gemm,
    generation,
    graphs,
    hadamard,
    harness,
    invariance,
    masks,
    moe,
    mxfp8,
    pyg,
    ternary,
)
from .harness import Row, fastest_peer, wait_for_compiled_kernels

# Each family's cases, and how they are measured.
FAMILIES: dict[str, tuple[Callable[..., Any], Callable[..., Row]]] = {
    "gemm": (gemm.cases, graphs.measure_either),
    "moe": (moe.cases, moe.measure),
    "fp8": (fp8.cases, graphs.measure),
    "mxfp8": (mxfp8.cases, graphs.measure),
    "hadamard": (hadamard.cases, graphs.measure),
    "ternary": (ternary.cases, graphs.measure),
    "attention": (attention.cases, harness.measure),
    "decoding": (decoding.cases, graphs.measure),
    "masks": (masks.cases, graphs.measure_either),
    "delta": (delta.cases, graphs.measure),
    "generation": (generation.cases, generation.measure),
    "pyg": (pyg.cases, pyg.measure),
    "float8": (float8.cases, float8.measure),
    "invariance": (invariance.cases, graphs.measure_either),
}


def table_line(row: Row) -> str:
    peer, peer_us = fastest_peer(row)
    limit = f"{row['limit_us']:.1f}" if "limit_us" in row else "-"
    extra = f"{row['peak_bytes'] / 1e6:.1f}" if "peak_bytes" in row else "-"
    return f"{row['case']:42}{row['us']:12.1f}{limit:>10}{extra:>10}{peer_us:12.1f}{peer_us / row['us']:9.2f}x  {peer}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="default: all")
    parser.add_argument("--out", type=Path, help="folder for the results")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--match", default="", metavar="REGEX", help="run only the cases whose name matches")
    parser.add_argument("--rounds", type=int, default=7, help="batches to take the median of")
    parser.add_argument(
        "--sustained",
        action="store_true",
        help="no rest between the batches of eager calls: the GPU runs at its power limit",
    )
    parser.add_argument(
        "--triples", type=Path, help="a graph for the pyg family: head, relation and tail, tab-separated"
    )
    args = parser.parse_args()
    if args.triples and not args.triples.is_file():
        parser.error(f"--triples must name a file, got {args.triples}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU that torch can use, and there is none")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    try:
        wanted = re.compile(args.match)
    except re.error as error:
        parser.error(f"--match must be a regular expression, got {args.match!r}: {error}")

    wait_for_compiled_kernels()
    device = torch.device(args.device)
    families = FAMILIES | {"pyg": (partial(pyg.cases, triples=args.triples), pyg.measure)}
    selected = {
        family: cases
        for family in ([args.family] if args.family else FAMILIES)
        if (cases := [(name, make) for name, make in families[family][0](device) if wanted.search(name)])
    }
    if not selected:
        parser.error(f"--match must fit a case such as gemm/aifb/fp32/fwd, got {args.match!r}")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    machine = {
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    }
    if device.type == "cuda":
        machine = {"gpu": torch.cuda.get_device_name()}
    print(*machine.values(), f"torch {torch.__version__}", sep=", ")
    print(f"{'case':42}{'us':>12}{'limit us':>10}{'extra MB':>10}{'peer us':>12}{'speed-up':>10}  fastest peer")
    for family, cases in selected.items():
        rows, measure = [], FAMILIES[family][1]
        for name, make in cases:
            torch.manual_seed(0)
            rows.append(measure(name, make(), device, args.rounds, not args.sustained))
            print(table_line(rows[-1]), flush=True)
        if args.out:
            report = {**machine, "torch": torch.__version__, "results": rows}
            (args.out / f"{family}.json").write_text(json.dumps(report, indent=1) + "\n")
    # torch aborts if Python exits while autograd's GPU thread still frees the tensors of the last backward pass.
    time.sleep(0.2)


if __name__ == "__main__":
    main()
