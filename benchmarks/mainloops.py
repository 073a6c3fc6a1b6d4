"""Times each GEMM kernel that has a mainloop of its own, and CUTLASS's, beside what would take its place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tilewright import explain, pq2_linear, pq2_quantize, segment_matmul
from tilewright._explain import overridden

from .graphs import GraphTimer, environment
from .harness import DTYPES

Comparison = tuple[str, str, Callable[[], Any]]  # a description, the kernel, and the call

# The step, its precision, the rows and the groups, and K and N.
OWN_MAINLOOPS = [
    *(("forward", precision, 10**6, 200, k, n) for precision in ("bf16", "fp32") for k, n in [(64, 64), (256, 128)]),
    *(("both gradients", "bf16", 10**6, 200, width, width) for width in (64, 128)),
    *(("forward", precision, 10**5, 20, 1024, 1024) for precision in ("tf32", "fp32")),
    *(("forward", "bf16", rows, 1, 4096, 4096) for rows in (16, 256)),
    *(
        (step, precision, 400_000, 32, 301, 301)
        for step in ("forward", "weight gradient")
        for precision in ("bf16", "fp32")
    ),
]
CUTLASS = [
    *(("forward", precision, 2**26 // k, 64, k, k) for precision in ("bf16", "tf32") for k in (64, 128, 256, 512)),
    *(
        (step, precision, rows, 64, 2048, 1536)
        for step in ("forward", "weight gradient")
        for precision in ("bf16", "tf32")
        for rows in (4096, 32768)
    ),
]


def segments(step: str, precision: str, rows: int, groups: int, k: int, n: int) -> Comparison:
    randn = partial(torch.randn, device="cuda", dtype=DTYPES[precision])
    inputs, other, grad = randn(rows, k), randn(groups, k, n), randn(rows, n)
    ptr, tf32 = torch.arange(groups + 1, device="cuda") * (rows // groups), precision == "tf32"
    run = partial(segment_matmul, inputs, ptr, other, None, tf32)
    kernel = explain(segment_matmul, *run.args)[step].name
    if step != "forward":
        weights = other if step == "both gradients" else None
        run = partial(torch.ops.tilewright._segment_matmul_backward, grad, ptr, inputs, weights, False, False, tf32)
    return f"{step}, {precision}, {rows} in {groups}, {k} x {n}", kernel, run


def ternary() -> Iterator[Comparison]:
    packed = pq2_quantize(torch.randn(17408, 5120, device="cuda"))
    for tokens in (64, 256, 2048):
        x = torch.randn(tokens, 5120, device="cuda", dtype=torch.bfloat16)
        yield (
            f"ternary, {tokens} tokens",
            explain(pq2_linear, x, packed)["forward"].name,
            partial(pq2_linear, x, packed),
        )


def compare(comparison: Comparison, **choices: int) -> None:
    """With the call under the given overrides."""
    name, kernel, run = comparison
    timer = GraphTimer(10**9, rotates=False)
    timer.add("own", run, [()])
    with overridden(**choices):
        timer.add("other", run, [()])
    own, other = timer.median_microseconds(rounds=3).values()
    print(f"{name:52}{kernel:24}{own:10.1f}{other:12.1f}{other / own:8.2f}", flush=True)


def main() -> None:
    print(f"{'case':52}{'kernel':24}{'own us':>10}{'other us':>12}{'ratio':>8}")
    for sizes in OWN_MAINLOOPS:
        compare(segments(*sizes), shared_mainloop=1)
    for comparison in ternary():
        compare(comparison, shared_mainloop=1)
    for kernels in ("portable", "auto"):
        for sizes in CUTLASS:
            if kernels == "portable" or sizes[1] == "bf16":
                with environment(TILEWRIGHT_KERNELS=kernels)(), overridden(cutlass=1):
                    compare(segments(*sizes), cutlass=0)


if __name__ == "__main__":
    main()
