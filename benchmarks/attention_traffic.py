"""Reads the backward kernel's DRAM bytes and L2 hit rate under each schedule with Nsight Compute, ncu."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch

from .attention import SCHEDULES, WORKLOADS, Tensors

CASES = ("causal-2k", "causal-8k", "full-8k", "gqa-8k", "window1k-8k")
METRICS = {"dram__bytes.sum": "dram_bytes", "lts__t_sector_hit_rate.pct": "l2_hit_percent"}


def launch_each() -> None:
    for case in CASES:
        for run in Tensors(WORKLOADS[case], torch.device("cuda"), requires_grad=False).scheduled_backward().values():
            run()
    torch.cuda.synchronize()


def profile() -> dict[str, dict[str, dict[str, float]]]:
    with tempfile.NamedTemporaryFile("r") as log:
        options = ["--csv", "--print-units=base", "--clock-control=none", "--kernel-name=backward_sm90"]
        options += [f"--metrics={','.join(METRICS)}", f"--log-file={log.name}"]
        program = f"from {__spec__.name} import launch_each; launch_each()"
        subprocess.run(["ncu", *options, sys.executable, "-c", program], check=True)
        readings = list(csv.DictReader(line for line in log if line.startswith('"')))
    launches = list(product(CASES, SCHEDULES))
    traffic: dict[str, dict[str, dict[str, float]]] = {case: {name: {} for name in SCHEDULES} for case in CASES}
    for reading in readings:
        case, schedule = launches[int(reading["ID"])]
        traffic[case][schedule][METRICS[reading["Metric Name"]]] = float(reading["Metric Value"].replace(",", ""))
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention_traffic", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for attention-traffic.json")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "traffic": profile()}
    (folder / "attention-traffic.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
