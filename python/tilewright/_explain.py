"""Which kernels a call gets: the real operator, run dry on meta tensors."""

import inspect
import sys
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .ops.torch_private import TorchDispatchMode, dispatch_to_kernel, tree_leaves, tree_map_only


@dataclass(frozen=True)
class Gpu:
    """The planner's view of a GPU. `capability` is 90 for 9.0 and 0 on AMD; `shared_bytes` is per SM."""

    capability: int
    multiprocessors: int
    shared_bytes: int
    amd: bool = False
    l2_bytes: int = 50 * 2**20


H100 = Gpu(capability=90, multiprocessors=132, shared_bytes=228 * 1024)


@dataclass(frozen=True)
class KernelChoice:
    name: str
    math: str = ""
    tile: tuple[int, int] | None = None
    blocks: int = 0
    workspace_bytes: int = 0
    access_bytes: tuple[int, int, int] | None = None  # per load, store and transposed store; 1 suits any alignment
    threads: int | None = None
    halo: bool = False  # whether tiles overlap, so as to write whole sectors
    estimated_us: float | None = None
    section_heads: int | None = None  # the query heads of an L2 swizzle group, whose tiles run together
    splits: int = 1  # the blocks that share one tile's keys
    source: str = field(default="", repr=False, compare=False)  # of a cast, as NVRTC would compile it

    def __str__(self) -> str:
        if self.tile is None:
            return self.name
        parts = [self.name, self.math, f"tile {self.tile[0]}x{self.tile[1]}{' with halo' if self.halo else ''}"]
        parts.append(f"{self.blocks} blocks" + (f" of {self.threads} threads" if self.threads else ""))
        parts.append(f"{self.workspace_bytes / 2**20:.1f} MiB workspace")
        if self.access_bytes:
            parts.append("accesses " + "/".join("any" if width == 1 else str(width) for width in self.access_bytes))
        if self.section_heads:
            parts.append(f"L2 swizzle of {self.section_heads} heads")
        if self.splits > 1:
            parts.append(f"keys in {self.splits} splits")
        if self.estimated_us:
            parts.append(f"about {self.estimated_us:.1f} us")
        return ", ".join(parts)


class Explanation(dict[str, KernelChoice]):
    """The kernel of each pass, by its name. Prints as a table."""

    def __str__(self) -> str:
        return "\n".join(f"{name + ':':<16} {choice}" for name, choice in self.items())


class _PastFakeKernels(TorchDispatchMode):
    """Sends our operators' meta tensors to the real kernel, which serves every device."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "tilewright":
            return op(*args, **kwargs or {})
        return dispatch_to_kernel(op, *args, **kwargs or {})


def _stand_in(tensor: Tensor) -> Tensor:
    """As aligned as the tensor: torch aligns its allocations, so the offset decides."""
    sizes, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True) if size)
    return torch.empty(offset + reach + 1, dtype=tensor.dtype, device="meta").as_strided(sizes, strides, offset)


def _backward_passes(name: str, arguments: dict[str, Any]) -> list[list[Tensor]]:
    """The tensors that want a gradient, in each pass that has kernels of its own to report."""
    floats = [leaf for leaf in arguments.values() if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if name in ("segment_matmul", "linear"):
        return [floats[:1], floats[1:2], floats]
    trains = name in ("moe_experts", "pq2_linear") or (name.startswith("attention") and "paged" not in name)
    return [floats] if trains else []


def _choices(fields: list[str], default_math: str) -> Explanation:
    """Reads what csrc/runtime/report.h writes. A step's first kernel counts."""
    entries: list[dict[str, Any]] = []
    for name, _, text in (entry.partition("=") for entry in fields):
        if name == "step":
            entries.append({})
        entries[-1][name] = text if name in ("step", "name", "math", "source") else literal_eval(text)
    explanation = Explanation()
    for entry in entries:
        step = entry.pop("step")
        entry.setdefault("math", default_math if "tile" in entry else "")
        if step != "forward" or not explanation:  # a later one is of an operator that the backward pass calls
            explanation.setdefault(step, KernelChoice(**entry))
    return explanation or Explanation(forward=KernelChoice("none"))


def explain(op: Callable[..., Any] | str, *args: Any, gpu: Gpu | None = None, **kwargs: Any) -> Explanation:
    """Tells which kernels ``op(*args, **kwargs)`` gets. It checks the arguments as the call would, and reads no value.

    Args:
        op: An operator, or its name.
        gpu: Plans for this GPU in place of the tensors' device. The tensors may then be meta tensors.

    Example:
        >>> import torch
        >>> from tilewright import H100, segment_matmul
        >>> inputs = torch.empty(100_000, 64, dtype=torch.bfloat16, device="meta")
        >>> other = inputs.new_empty(50, 64, 64)
        >>> print(explain(segment_matmul, inputs, torch.arange(51), other, gpu=H100))
        forward:         resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        input gradient:  resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        weight gradient: warp_specialised_sm90, bf16, tile 256x128, 132 blocks, 4.1 MiB workspace
        both gradients:  fused_sm90, bf16, tile 64x64, 132 blocks, 4.1 MiB workspace
    """
    package = vars(sys.modules["tilewright"])
    known = [name for name in package["__all__"] if hasattr(torch.ops.tilewright, name)]
    name = op if isinstance(op, str) else getattr(op, "__name__", repr(op)).removesuffix(".default")
    if name not in known:
        raise ValueError(f"explain: op must be one of {', '.join(known)}, got {name!r}")
    if gpu is not None and ((gpu.capability < 80 and not gpu.amd) or gpu.multiprocessors < 2):
        raise ValueError(f"explain: gpu must have capability 80 or more and 2 multiprocessors or more, got {gpu}")
    given = inspect.signature(package[name]).bind(*args, **kwargs).arguments
    model = next((leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)), torch.empty(0))
    described = [gpu.capability, gpu.multiprocessors, gpu.shared_bytes, int(gpu.amd), gpu.l2_bytes] if gpu else []

    torch.ops.tilewright._begin_dry_run(described, model.device.index if model.is_cuda else None)
    try:
        with torch.inference_mode(False), torch.enable_grad(), _PastFakeKernels():
            arguments = tree_map_only(Tensor, _stand_in, dict(given))
            package[name](**arguments)
            for leaves in _backward_passes(name, arguments):
                for leaf in leaves:
                    leaf.requires_grad_()
                out = tree_leaves(package[name](**arguments))[0]
                torch.autograd.grad(out, leaves, torch.empty_like(out))
                for leaf in leaves:
                    leaf.requires_grad_(False)
    finally:
        fields = torch.ops.tilewright._end_dry_run()
    return _choices(fields, str(model.dtype).removeprefix("torch."))


@contextmanager
def overridden(**choices: int) -> Iterator[None]:
    """Makes this thread's calls take choices in their planners' place: see Overrides in csrc/runtime/gpu.h."""
    torch.ops.tilewright._override(**choices)
    try:
        yield
    finally:
        torch.ops.tilewright._override()


def cast_candidates(op: str, *args: Any, **kwargs: Any) -> list[KernelChoice]:
    """Every tile kernel that could run a cast, in the order that `fp8_candidate` counts in."""
    found: list[KernelChoice] = []
    while True:
        try:
            with overridden(fp8_candidate=len(found)):
                choice = explain(op, *args, **kwargs)["forward"]
        except RuntimeError as error:
            if "pinned candidate" in str(error):
                return found
            raise
        if not choice.source:
            return found
        found.append(choice)
