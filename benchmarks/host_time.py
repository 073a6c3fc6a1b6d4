"""Times eager calls on inputs so small that the host, not the GPU, sets the pace. Needs a GPU."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import tilewright as tw
from tilewright._timing import Call, median_microseconds

from .sweeps.workloads import randn


def gemms(inputs: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [a @ b for a, b in zip(inputs, others, strict=True)]


def calls() -> dict[str, Call]:
    x, one, ptr = randn(8, 1024), torch.ones(1), torch.tensor([0, 3, 8])
    other, weight, q = randn(2, 1024, 64), randn(1024), randn(1, 64, 1, 64)
    trained, by_head = other.clone().requires_grad_(), q.transpose(1, 2)
    pairs = [x] * 16, [randn(1024, 64).requires_grad_() for _ in range(16)]
    experts = randn(8, 64), torch.randint(2, [8, 2]), randn(8, 2), randn(2, 128, 64), randn(2, 64, 64)
    return {
        "torch.add": partial(torch.add, x, x),
        "torch.mm": partial(torch.mm, x, other[0]),
        "segment_matmul": partial(tw.segment_matmul, x, ptr, other),
        "segment_matmul, for training": partial(tw.segment_matmul, x, ptr, trained),
        "torch.mm, 16 pairs for training": partial(gemms, *pairs),
        "grouped_matmul, the same": partial(tw.grouped_matmul, *pairs),
        "moe_experts": partial(tw.moe_experts, *experts),
        "fp8_cast": partial(tw.fp8_cast, x, one),
        "fp8_cast_transpose": partial(tw.fp8_cast_transpose, x, one),
        "mxfp8_quantize": partial(tw.mxfp8_quantize, x),
        "mxfp8_quantize_both": partial(tw.mxfp8_quantize_both, x),
        "torch's rms_norm": partial(functional.rms_norm, x, [1024], weight),
        "rms_norm_hadamard": partial(tw.rms_norm_hadamard, x, weight),
        "pq2_linear": partial(tw.pq2_linear, x, tw.pq2_quantize(randn(64, 1024))),
        "torch's attention": partial(functional.scaled_dot_product_attention, by_head, by_head, by_head),
        "attention": partial(tw.attention, q, q, q),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for host-time.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use, and there is none")
    with torch.device("cuda") as device:
        timed = calls()
    times = {name: round(us, 1) for name, us in median_microseconds(timed, device, rounds=15, rest=False).items()}
    for name, us in times.items():
        print(f"{name:36}{us:8.1f} us")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "us": times}
        (args.out / "host-time.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
