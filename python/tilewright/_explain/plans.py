"""What the planners are asked about, and what they answer."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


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
    section_heads: int | None = None  # the query heads whose tiles run together, so as to share L2
    splits: int = 1  # the blocks that share one tile's keys

    def __str__(self) -> str:
        if self.tile is None:
            return self.name
        parts = [self.name, self.math, f"tile {self.tile[0]}x{self.tile[1]}{' with halo' if self.halo else ''}"]
        parts.append(f"{self.blocks} blocks" + (f" of {self.threads} threads" if self.threads else ""))
        parts.append(f"{self.workspace_bytes / 2**20:.1f} MiB workspace")
        if self.access_bytes:
            parts.append("accesses " + "/".join("any" if width == 1 else str(width) for width in self.access_bytes))
        if self.section_heads:
            parts.append(f"heads in sections of {self.section_heads}")
        if self.splits > 1:
            parts.append(f"keys in {self.splits} splits")
        if self.estimated_us:
            parts.append(f"about {self.estimated_us:.1f} us")
        return ", ".join(parts)


class Explanation(dict[str, KernelChoice]):
    """The kernel of each pass, by its name. Prints as a table."""

    def __str__(self) -> str:
        return "\n".join(f"{name + ':':<16} {choice}" for name, choice in self.items())


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def host_module() -> Any:
    return importlib.import_module("tilewright._host")


def device_info(model: Tensor, gpu: Gpu | None) -> Any:
    """The planner's view of `gpu`, else of the tensor's device; None for the CPU."""
    host = host_module()
    if gpu is None and model.is_cuda:
        found = torch.cuda.get_device_properties(model.device)
        amd = torch.version.hip is not None
        capability = 0 if amd else 10 * found.major + found.minor
        shared_bytes = 64 * 1024 if amd else found.shared_memory_per_multiprocessor
        gpu = Gpu(capability, found.multi_processor_count, shared_bytes, amd, found.L2_cache_size)
        hopper = host.use_hopper_kernels(capability)
    else:
        hopper = gpu is not None and gpu.capability == 90 and not gpu.amd
    return gpu and host.DeviceInfo(gpu.capability, gpu.multiprocessors, gpu.shared_bytes, hopper, gpu.amd, gpu.l2_bytes)


def stand_in_address(tensor: Tensor) -> int:
    """As aligned as the tensor. torch aligns its allocations, so the offset decides; a meta tensor has nothing else."""
    return 256 + int(tensor.storage_offset()) * tensor.element_size()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
