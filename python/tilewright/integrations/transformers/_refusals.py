"""Errors for the inputs to which no back end would give a right result."""

import torch
from torch import Tensor

from ...ops.library import is_capturing
from ...ops.torch_private import assert_async

_USE_EAGER = "use eager attention"


def refusal(feature: str, remedy: str = _USE_EAGER) -> NotImplementedError:
    return NotImplementedError(_message(feature, remedy))


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at the values: not while a program is traced, or a CUDA graph captured."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing(tensor))


def refuse_any(found: Tensor, feature: str, remedy: str = _USE_EAGER) -> None:
    """Raises if any entry is true. Where the host cannot look, the device asserts when the program runs."""
    if not can_read(found):
        assert_async(~found.any(), _message(feature, remedy))
    elif found.any():
        raise refusal(feature, remedy)


def _message(feature: str, remedy: str) -> str:
    # Inductor pastes the text into a string literal of the code that it generates, so it must hold no quotes.
    return f"tilewright attention does not support {feature}; {remedy}"
