"""Runs every GPU kernel under compute-sanitizer's tools, side by side."""

import argparse
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.sanitizer.coverage import print_coverage
from tests.sanitizer.tools import TOOL_OPTIONS, ToolRun

FIRST_PORT, PORTS_PER_PROCESS = 49152, 16


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.sanitizer", description=__doc__)
    parser.add_argument("--coverage", action="store_true", help="list the kernels that the tour launches, and stop")
    parser.add_argument("--tools", nargs="+", choices=TOOL_OPTIONS, default=list(TOOL_OPTIONS))
    parser.add_argument("--jobs", type=int, default=3, help="processes for each tool")
    parser.add_argument("--seconds", type=float, default=600, help="end every process after so long")
    parser.add_argument("--patience", type=float, default=60, help="the seconds after which a call counts as hung")
    parser.add_argument("--random-cases", type=int, default=500, help="property cases to run after the tour")
    parser.add_argument("--match", default="", help="only the calls whose description holds this text")
    parser.add_argument("--logs", type=Path, help="a folder for each tool's output")
    parser.add_argument("--sanitizer", default=shutil.which("compute-sanitizer"))
    options = parser.parse_args()
    if not options.coverage and not options.sanitizer:
        parser.error("compute-sanitizer is not on PATH: give --sanitizer")
    return options


def main():
    options = parse_options()
    if options.coverage:
        return bool(print_coverage())
    runs = [ToolRun(tool, options, time.monotonic() + options.seconds) for tool in options.tools]
    if not runs[0].stops:
        return f"no call's description holds {options.match!r}"
    shares = [(run, first) for run in runs for first in range(options.jobs)]
    with ThreadPoolExecutor(len(shares)) as pool:
        ports = range(FIRST_PORT, 2**16, PORTS_PER_PROCESS)
        pending = [
            pool.submit(run.run_share, first, options.jobs, port)
            for (run, first), port in zip(shares, ports, strict=False)
        ]
    for run in runs:
        print(run, flush=True)
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            (options.logs / f"{run.tool}.log").write_text(f"{run}\n\n{''.join(run.log)}")
    for future in pending:
        future.result()
    return any(run.findings or run.unfinished for run in runs)


if __name__ == "__main__":
    sys.exit(main())
