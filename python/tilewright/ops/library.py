"""Loads libtilewright.so, and supplies what the stable ABI leaves to Python."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

LIBRARY_PATH = Path(__file__).parents[1] / "libtilewright.so"
torch.ops.load_library(str(LIBRARY_PATH))

_registrations = torch.library.Library("tilewright", "IMPL")


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


# What torch.compiler.assume_constant_result does, without the seconds that it takes to import the compiler.
tf32_allowed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def call(op: OpOverload, *args: Any) -> Any:
    """Calls `op`, past its Python autograd kernel when nothing needs a gradient: that halves the host time."""
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))
        or torch._C._are_functorch_transforms_active()
    ):
        return op(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def _autocast_kernel(op: OpOverload, device_type: str, key: torch._C.DispatchKey) -> Callable[..., Any]:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        eligible = (
            isinstance(value, Tensor)
            and value.is_floating_point()
            and value.dtype != torch.float64
            and value.device.type == device_type
        )
        return value.to(torch.get_autocast_dtype(device_type)) if eligible else value

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return op(*map(cast, args))

    return kernel


def follow_autocast(op: OpOverload) -> None:
    """Runs `op` in the user's autocast dtype, as torch.mm is. torch.library.register_autocast fixes one dtype."""
    keys = torch._C.DispatchKey
    for device_type, key in (("cpu", keys.AutocastCPU), ("cuda", keys.AutocastCUDA)):
        _registrations.impl(op, _autocast_kernel(op, device_type, key), key.name)
