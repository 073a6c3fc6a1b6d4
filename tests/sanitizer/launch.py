"""The program that the sanitizer runs: the tour's calls and then further ones, on a GPU and without references."""

import argparse
import itertools
from dataclasses import replace

import torch

from tests.properties import catalogue
from tests.properties.paths import Run, available_paths, taking
from tests.sanitizer.direct import DIRECT
from tests.sanitizer.tour import TOUR, Stop, in_other_dtypes
from tilewright import batch_invariant

BEGINS, RAISED = "call:", "raised:"


def stops(tool, random_cases, match):
    names = itertools.islice(catalogue.case_names(catalogue.BUILDERS), random_cases)
    paths = itertools.cycle(["cuda", "cuda", "cuda-portable"])
    random = [Stop(name, path, {"large": False}) for name, path in zip(names, paths, strict=False)]
    # The time may run out, so the two kinds of further call take turns, in runs that every process has a share of.
    others = list(in_other_dtypes())
    runs = range(0, max(len(random), len(others)), 24)
    every = TOUR + [stop for first in runs for kind in (random, others) for stop in kind[first : first + 24]]
    return [as_seen_by(tool, stop) for stop in every if match in str(stop)]


def as_seen_by(tool, stop):
    # initcheck does not see TMA's stores, which on Hopper these operators go on to read.
    if tool == "initcheck" and stop.operator.startswith(("attention", "moe_experts", "float8_linear")):
        return replace(stop, path="cuda-portable")
    # memcheck stops a thread at a partial cp.async at a tensor's end, and the mat-vec would wait for it for ever.
    if tool == "memcheck" and stop.operator == "pq2_linear" and stop.path == "cuda-portable":
        return replace(stop, fixed=stop.fixed | {"dense": True, "rows": -(-stop.fixed.get("rows", 40) // 8) * 8})
    return stop


def visit(stop):
    if stop.operator in DIRECT:
        if stop.path in available_paths():
            with taking(stop.path):
                DIRECT[stop.operator](**stop.fixed)
        return torch.cuda.synchronize()
    case, _ = catalogue.build(stop.name, **stop.fixed)
    if not case.cpu_only and stop.path in available_paths():
        with taking(stop.path), batch_invariant(stop.invariant):
            Run.of(case, "cuda", pinned=False)
        torch.cuda.synchronize()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("random_cases", "first", "step"):
        parser.add_argument(name, type=int)
    parser.add_argument("tool")
    parser.add_argument("match")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # its thread aborts a process that ends while it still cleans up
    if "cuda" not in available_paths():
        raise SystemExit("this needs a GPU, and a build for it")
    torch.cuda.synchronize()
    calls = list(enumerate(stops(options.tool, options.random_cases, options.match)))
    for index, stop in calls[options.first :: options.step]:
        print(BEGINS, index, flush=True)
        try:
            visit(stop)
        except Exception as error:
            # The context may be lost, so a new process takes over.
            print(RAISED, type(error).__name__, str(error).partition("\n")[0], flush=True)
            raise SystemExit(1) from None


if __name__ == "__main__":
    main()
