"""Asks the kernel planner, which needs no GPU, what a call would run."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .ops.gemm import _is_transposed, grouped_matmul, segment_matmul
from .ops.library import tf32_allowed


@dataclass(frozen=True)
class Gpu:
    """What the planner knows of a GPU. `capability` is 90 for 9.0; `shared_bytes` is per multiprocessor."""

    capability: int
    multiprocessors: int
    shared_bytes: int


H100 = Gpu(capability=90, multiprocessors=132, shared_bytes=228 * 1024)


@dataclass(frozen=True)
class KernelChoice:
    name: str
    math: str = ""
    tile: tuple[int, int] | None = None
    blocks: int = 0
    workspace_bytes: int = 0

    def __str__(self) -> str:
        if self.tile is None:
            return self.name
        return (
            f"{self.name}, {self.math}, tile {self.tile[0]}x{self.tile[1]}, {self.blocks} blocks, "
            f"{self.workspace_bytes / 2**20:.1f} MiB workspace"
        )


class Explanation(dict[str, KernelChoice]):
    """The kernel of each pass, by its name. Prints as a table."""

    def __str__(self) -> str:
        return "\n".join(f"{name + ':':<17}{choice}" for name, choice in self.items())


def host_module() -> Any:
    return importlib.import_module("tilewright._host")


class _Planner:
    """Turns tensors into the planner's views, and its answers into KernelChoices."""

    def __init__(self, op: str, model: Tensor, gpu: Gpu | None) -> None:
        self.op = op
        self.host = host_module()
        if gpu is None and model.is_cuda:
            found = torch.cuda.get_device_properties(model.device)
            capability = 10 * found.major + found.minor
            gpu = Gpu(capability, found.multi_processor_count, found.shared_memory_per_multiprocessor)
            hopper = self.host.use_hopper_kernels(capability)
        else:
            hopper = gpu is not None and gpu.capability == 90
        self.device = gpu and self.host.DeviceInfo(gpu.capability, gpu.multiprocessors, gpu.shared_bytes, hopper)

    def matrix(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return self.host.Matrix()
        if tensor.dim() < 2:
            raise ValueError(f"{self.op}: expected a matrix, got shape {list(tensor.shape)}")
        dtype = self.host.DType.__members__.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise TypeError(f"{self.op}: tensors must be bfloat16, float16, float32 or float64, got {tensor.dtype}")
        # torch aligns its allocations, so the offset decides; a meta tensor has nothing else.
        address = 256 + tensor.storage_offset() * tensor.element_size()
        return self.host.Matrix(address, dtype, *tensor.shape[-2:], *tensor.stride()[-2:])

    def choose(self, output_elements: int, plan: Callable[..., dict[str, Any]], *args: Any) -> KernelChoice:
        if output_elements == 0:
            return KernelChoice("none")
        return KernelChoice(**plan(*args, self.device)) if self.device else KernelChoice("cpu")


def _explain_segment(
    gpu: Gpu | None,
    inputs: Tensor,
    ptr: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    allow_tf32: bool | None = None,
) -> Explanation:
    planner = _Planner("segment_matmul", inputs, gpu)
    gemm, view = planner.host.gemm, planner.matrix
    tf32 = tf32_allowed() if allow_tf32 is None else allow_tf32
    grad = segment_matmul(inputs.detach().to("meta"), ptr.to("meta"), other.detach().to("meta"))
    groups = other.shape[0]

    def product(rows: Tensor, weights: Tensor, added: Tensor | None) -> KernelChoice:
        args = (groups, view(rows), view(weights), weights.stride(0), view(added), tf32)
        return planner.choose(rows.shape[0] * weights.shape[2], gemm.plan_product, *args)

    left, right = (grad, inputs) if _is_transposed(other) else (inputs, grad)
    explanation = Explanation(forward=product(inputs, other, bias))
    explanation["input gradient"] = product(grad, other.mT, None)
    explanation["weight gradient"] = planner.choose(
        other.numel(), gemm.plan_outer, groups, view(left), view(right), tf32
    )
    fused_args = (groups, view(grad), view(inputs), view(other), other.stride(0), tf32, planner.device)
    if planner.device and (fused := gemm.plan_fused(*fused_args)):
        explanation["both gradients"] = KernelChoice(**fused)
    if bias is not None:
        explanation["bias gradient"] = planner.choose(bias.numel(), gemm.plan_sum, groups, view(grad))
    return explanation


def _explain_grouped(
    gpu: Gpu | None,
    inputs: list[Tensor],
    others: list[Tensor],
    biases: list[Tensor] | None = None,
    allow_tf32: bool | None = None,
) -> Explanation:
    if not inputs:
        return Explanation(forward=KernelChoice("none"))
    planner = _Planner("grouped_matmul", inputs[0], gpu)
    outputs = grouped_matmul([a.detach().to("meta") for a in inputs], [b.detach().to("meta") for b in others])
    pairs = [(planner.matrix(a), planner.matrix(b)) for a, b in zip(inputs, others, strict=True)]
    tf32 = tf32_allowed() if allow_tf32 is None else allow_tf32
    elements = sum(out.numel() for out in outputs)
    return Explanation(forward=planner.choose(elements, planner.host.gemm.plan_grouped, pairs, tf32))


_EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    "segment_matmul": _explain_segment,
    "grouped_matmul": _explain_grouped,
}


def explain(op: Callable[..., Any] | str, *args: Any, gpu: Gpu | None = None, **kwargs: Any) -> Explanation:
    """Tells which kernels ``op(*args, **kwargs)`` gets, without running it.

    Args:
        op: An operator, or its name.
        gpu: Plans for this GPU in place of the tensors' device. The tensors may then be meta tensors.

    Example:
        >>> inputs = torch.empty(100_000, 64, dtype=torch.bfloat16, device="meta")
        >>> other = inputs.new_empty(50, 64, 64)
        >>> print(explain(segment_matmul, inputs, torch.arange(51), other, gpu=H100))
        forward:         resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        input gradient:  resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        weight gradient: stream_sm90, bf16, tile 256x128, 132 blocks, 4.1 MiB workspace
        both gradients:  fused_sm90, bf16, tile 64x64, 132 blocks, 4.1 MiB workspace
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", repr(op)).removesuffix(".default")
    if name not in _EXPLAINERS:
        raise ValueError(f"explain: op must be one of {', '.join(_EXPLAINERS)}, got {name!r}")
    if gpu is not None and (gpu.capability < 80 or gpu.multiprocessors < 2):
        raise ValueError(f"explain: gpu must have capability 80 or more and 2 multiprocessors or more, got {gpu}")
    return _EXPLAINERS[name](gpu, *args, **kwargs)
