"""Arguments as the planners of the casts see them."""

from typing import Any

import torch
from torch import Tensor

from .plans import dtype_name, host_module, stand_in_address


def as_stack(tensor: Tensor, layered: bool) -> Tensor:
    """A meta tensor [layers, rows, cols], laid out as the operator reads this one."""
    meta = torch.empty(0, dtype=tensor.dtype, device="meta")
    meta = meta.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return meta.reshape(-1, *meta.shape[-2:]) if layered else meta.reshape(1, -1, *meta.shape[-1:] or [1])


def plane(stack: Tensor | None) -> Any:
    if stack is None:
        return host_module().fp8.Plane(0, 0, 0, 0)
    layer, row, col = (stride * stack.element_size() for stride in stack.stride())
    return host_module().fp8.Plane(stand_in_address(stack), layer, row, col if stack.shape[2] > 1 else stack.itemsize)


def choose(op: str, what: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{op}: {what} must be one of {', '.join(map(str, choices))}, got {value}")
    return choices[value]


def float_element(op: str, dtype: torch.dtype) -> Any:
    names = {choice: dtype_name(choice) for choice in (torch.bfloat16, torch.float16, torch.float32)}
    return host_module().fp8.Element.__members__[choose(op, "x's dtype", dtype, names)]
