"""Times each GEMM kernel that has a mainloop of its own beside the shared mainloop that would take its place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tilewright import explain, pq2_linear, pq2_quantize, segment_matmul
from tilewright._explain import overridden
from tilewright._timing import median_microseconds

from .harness import DTYPES

# The step, its precision, and K and N, on a million rows in 200 groups.
SEGMENTS = [
    *(("forward", precision, k, n) for precision in ("bf16", "fp32") for k, n in [(32, 32), (64, 64), (256, 128)]),
    *(("both gradients", "bf16", width, width) for width in (64, 128)),
    *(("forward", precision, 1024, 1024) for precision in ("tf32", "fp32")),
]


def cases() -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """A description, the kernel, and the call."""
    for step, precision, k, n in SEGMENTS:
        randn = partial(torch.randn, device="cuda", dtype=DTYPES[precision])
        inputs, other, grad = randn(10**6, k), randn(200, k, n), randn(10**6, n)
        ptr, tf32 = torch.arange(201, device="cuda") * 5000, precision == "tf32"
        run = partial(segment_matmul, inputs, ptr, other, None, tf32)
        kernel = explain(segment_matmul, *run.args)[step].name
        if step != "forward":
            run = partial(torch.ops.tilewright._segment_matmul_backward, grad, ptr, inputs, other, False, False, tf32)
        yield f"{step}, {precision}, {k} x {n}", kernel, run
    packed = pq2_quantize(torch.randn(17408, 5120, device="cuda"))
    for tokens in (64, 256, 2048):
        x = torch.randn(tokens, 5120, device="cuda", dtype=torch.bfloat16)
        yield (
            f"ternary, {tokens} tokens",
            explain(pq2_linear, x, packed)["forward"].name,
            partial(pq2_linear, x, packed),
        )


def on_the_shared_mainloop(run: Callable[[], Any]) -> Any:
    with overridden(shared_mainloop=1):
        return run()


def main() -> None:
    print(f"{'case':36}{'kernel':24}{'own us':>10}{'shared us':>12}{'ratio':>8}")
    for name, kernel, run in cases():
        runs: dict[str, Callable[[], Any]] = {"own": run, "shared": partial(on_the_shared_mainloop, run)}
        own, shared = median_microseconds(runs, torch.device("cuda"), rounds=3).values()
        print(f"{name:36}{kernel:24}{own:10.1f}{shared:12.1f}{shared / own:8.2f}")


if __name__ == "__main__":
    main()
