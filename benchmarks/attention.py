"""Attention forward and backward beside torch's back ends, the scheduler's alternatives, and a sweep over lengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright import attention_varlen_with_lse, attention_with_lse
from tilewright._explain import overridden

from .graphs import environment
from .harness import DTYPES, Case, Run, log_normal_sizes


@dataclass(frozen=True)
class Workload:
    batch: int
    length: int
    heads: tuple[int, int] = (16, 16)
    dim: int = 128
    causal: bool = True
    left: int = -1
    packed: bool = False  # then the lengths are log-normal, with `length` as their mean
    precision: str = "bf16"
    softcap: float = 0.0
    portable: bool = False
    value_dim: int | None = None
    keys: int | None = None  # of cross-attention
    in_graph: bool = False  # for a forward pass so short that the host would count

    def lengths(self) -> list[int]:
        if not self.packed:
            return [self.length] * self.batch
        return log_normal_sizes(self.batch, self.batch * self.length, sigma=1.0).tolist()

    def flops(self, backward: bool) -> int:
        def pairs(length: int) -> int:
            window = length if self.left < 0 else min(length, self.left + 1)
            return window * length - window * (window - 1) // 2 if self.causal else length * (self.keys or length)

        value_dim = self.value_dim or self.dim
        features = 3 * self.dim + 2 * value_dim if backward else self.dim + value_dim
        return 2 * features * self.heads[0] * sum(map(pairs, self.lengths()))

    def __str__(self) -> str:
        length = f"S={min(self.lengths())}..{max(self.lengths())}" if self.packed else f"S={self.length}"
        length += f" Sk={self.keys}" if self.keys else ""
        heads = f"Hq={self.heads[0]} Hkv={self.heads[1]} D={self.dim}" + (
            f" Dv={self.value_dim}" if self.value_dim else ""
        )
        mask = f"causal={self.causal:d} left={self.left}" + (f" softcap={self.softcap:g}" if self.softcap else "")
        return f"{self.precision} B={self.batch} {length} {heads} {mask}"


WORKLOADS = {
    "causal-2k": Workload(8, 2048),
    "causal-8k": Workload(2, 8192),
    "causal-16k": Workload(1, 16384),
    "full-8k": Workload(2, 8192, causal=False),
    "gqa-8k": Workload(2, 8192, (32, 8)),
    "window1k-8k": Workload(2, 8192, (32, 8), left=1023),
    "window4k-16k": Workload(1, 16384, left=4095),
    "causal-8k-d64": Workload(2, 8192, (32, 32), 64),
    "full-8k-d64": Workload(2, 8192, (32, 32), 64, causal=False),
    "packed-32k": Workload(16, 2048, (32, 8), packed=True),
    "causal-8k-d256": Workload(2, 8192, (8, 8), 256),
    "softcap-8k": Workload(2, 8192, softcap=50.0),
    "softcap-8k-d256": Workload(2, 8192, (8, 8), 256, softcap=50.0),
    "gpt2": Workload(32, 1024, (12, 12), 64, in_graph=True),
    "vit": Workload(256, 197, (12, 12), 64, causal=False, in_graph=True),
    "cross": Workload(16, 4096, (10, 10), 64, causal=False, keys=77, in_graph=True),
    "sft-2k": Workload(8, 2048, (32, 8)),
    "sft-4k": Workload(1, 4096, (32, 4)),
    "d96-4k": Workload(4, 4096, (32, 32), 96),
    "d256-4k": Workload(2, 4096, (24, 4), 256),
}
WORKLOADS |= {
    f"portable-{name}": replace(WORKLOADS[name], portable=True)
    for name in ("causal-8k", "gqa-8k", "window1k-8k", "causal-8k-d64", "causal-8k-d256")
}
SWEEP = {
    f"sweep-{length}": Workload(max(16384 // length, 1), length, (32, 8)) for length in (256, 1024, 3000, 12000, 32768)
}
ON_CPU = {
    "causal-2k": Workload(1, 2048, (8, 8), 64, precision="fp32"),
    "full-2k": Workload(1, 2048, (8, 8), 64, False, precision="fp32"),
}
# Overrides of the backward pass's scheduler.
SCHEDULES: dict[str, dict[str, Any]] = {
    "planned": {},
    "no semaphore": {},
    "descending": {"descending": 1},
    "ascending": {"descending": 0},
    "no swizzle": {"swizzle_heads": 2**20},
}


class Tensors:
    def __init__(self, workload: Workload, device: torch.device, requires_grad: bool) -> None:
        self.workload, self.longest = workload, max(workload.lengths())
        rows = (workload.batch * workload.length,) if workload.packed else (workload.batch, workload.length)
        randn = partial(torch.randn, device=device, dtype=DTYPES[workload.precision])
        query_heads, key_heads = workload.heads
        dim, value_dim = workload.dim, workload.value_dim or workload.dim
        keys = (workload.batch, workload.keys) if workload.keys else rows
        shapes = [(*rows, query_heads, dim), (*keys, key_heads, dim), (*keys, key_heads, value_dim)]
        self.qkv = [randn(shape, requires_grad=requires_grad) for shape in shapes]
        self.grad_out = randn(*rows, query_heads, value_dim)
        self.cu_seqlens = (
            torch.tensor([0, *workload.lengths()], device=device).cumsum(0).int() if workload.packed else None
        )
        self.sequences = (self.cu_seqlens, self.cu_seqlens, self.longest, workload.keys or self.longest)
        self.options: dict[str, Any] = {"causal": workload.causal, "window_size": (workload.left, -1)}
        self.options["softcap"] = workload.softcap

    def work(self, backward: bool) -> tuple[int, int]:
        """The bytes that a pass must move, and its FLOPs."""
        activations = self.grad_out.nbytes + sum(tensor.nbytes for tensor in self.qkv)
        return 2 * activations if backward else activations, self.workload.flops(backward)

    def ours(self) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv
        if (cu_seqlens := self.cu_seqlens) is None:
            return attention_with_lse(q, k, v, **self.options)
        return attention_varlen_with_lse(q, k, v, cu_seqlens, cu_seqlens, self.longest, self.longest, **self.options)

    def output(self) -> Tensor:
        return self.ours()[0]

    def flash(self) -> Tensor:
        """The operator behind SDPA's flash back end, which unlike SDPA takes windows and packed sequences."""
        window = {"window_size_left": self.workload.left, "window_size_right": 0} if self.workload.left >= 0 else {}
        return torch.ops.aten._flash_attention_forward(
            *self.qkv, *self.sequences, 0.0, self.workload.causal, False, **window
        )[0]

    def sdpa(self, backend: SDPBackend) -> Callable[[], Tensor]:
        """A window reaches SDPA as a dense mask."""
        workload, mask = self.workload, None
        if workload.left >= 0:
            seen = (
                self.grad_out.new_ones(workload.length, workload.length, dtype=torch.bool).tril().triu(-workload.left)
            )
            mask = seen.to(self.grad_out.dtype).log()

        def run() -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in self.qkv)
            with sdpa_kernel(backend):
                out = scaled_dot_product_attention(
                    q, k, v, mask, is_causal=workload.causal and mask is None, enable_gqa=True
                )
            return out.transpose(1, 2)

        return run

    def gradients_of(self, out: Tensor) -> Run:
        return lambda: list(torch.autograd.grad(out, self.qkv, self.grad_out, retain_graph=True))

    def timed(self, forward: Callable[[], Tensor], backward: bool) -> Run:
        return self.gradients_of(forward()) if backward else lambda: [forward()]

    @torch.no_grad()
    def scheduled_backward(self) -> dict[str, Run]:
        tensors = (self.grad_out, None, *(tensor.detach() for tensor in self.qkv), *self.ours())
        backward = partial(torch.ops.tilewright._attention_backward, *tensors, *self.sequences, **self.options)

        def run(name: str) -> list[Tensor]:
            with overridden(**SCHEDULES[name]):
                return backward(deterministic=name != "no semaphore")

        return {name: partial(run, name) for name in SCHEDULES}


def deterministically(run: Run) -> Run:
    """Without the filling of new tensors that torch's switch also brings."""

    def switched() -> list[Tensor]:
        torch._C._set_deterministic_fill_uninitialized_memory(False)
        torch._C._set_deterministic_algorithms(True)
        try:
            return run()
        finally:
            torch._C._set_deterministic_algorithms(False)
            torch._C._set_deterministic_fill_uninitialized_memory(True)

    return switched


def on_portable_kernels(run: Run) -> Run:
    def switched() -> list[Tensor]:
        with environment(TILEWRIGHT_KERNELS="portable")():
            return run()

    return switched


def make_case(workload: Workload, backward: bool, device: torch.device, in_depth: bool) -> Case:
    """The peers have no softcap. It changes these scores by less than the check allows."""
    tensors = Tensors(workload, device, backward)
    timed = partial(tensors.timed, backward=backward)
    peers = {"torch flash": timed(tensors.flash if device.type == "cuda" else tensors.sdpa(SDPBackend.FLASH_ATTENTION))}
    variants = {}
    if in_depth and not workload.packed:
        peers["cuDNN"] = timed(tensors.sdpa(SDPBackend.CUDNN_ATTENTION))
    if in_depth and backward:
        peers["torch flash, deterministic"] = deterministically(peers["torch flash"])
        if workload.portable or workload.dim <= 128:  # Hopper's kernels for wider heads have no dQ semaphore
            variants = tensors.scheduled_backward()
    ours = timed(tensors.output)
    if workload.portable:
        ours, variants = on_portable_kernels(ours), {name: on_portable_kernels(run) for name, run in variants.items()}
    case = Case(ours, peers, workload.precision, *tensors.work(backward), str(workload), variants)
    return replace(case, in_graph=workload.in_graph and not backward)


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Names, each with a function that makes its tensors."""
    for table in (WORKLOADS, SWEEP) if device.type == "cuda" else (ON_CPU,):
        for name, workload in table.items():
            for mode in ("fwd", "bwd"):
                yield (
                    f"attention/{name}/{mode}",
                    partial(make_case, workload, mode == "bwd", device, table is WORKLOADS),
                )
