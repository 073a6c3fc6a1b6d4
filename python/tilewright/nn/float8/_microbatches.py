"""The casts of a weight that the micro-batches of a step share."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...ops.library import is_capturing
from ...ops.torch_private import version_of
from ._recipes import Casts

Flag = bool | Tensor | None


def check_flag(name: str, flag: Flag) -> None:
    if not (flag is None or isinstance(flag, bool) or (isinstance(flag, Tensor) and flag.numel() == 1)):
        got = f"shape {list(flag.shape)}" if isinstance(flag, Tensor) else repr(flag)
        raise TypeError(f"{name} must be None, a bool or a tensor of one element, got {got}")


def can_share(flag: Flag, weight: Tensor) -> bool:
    """Only the host can tell that a weight has changed, so it must read the flag, and be there at every call."""
    if flag is None or torch.compiler.is_compiling() or is_capturing(weight) or weight.is_inference():
        return False
    return isinstance(flag, bool) or flag.is_cpu


class _StepCounter:
    """Of all optimizers. Fused ones, and those that write through `data`, leave a weight's version as it was."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_: Any) -> None:
        self.steps += 1


_step_counter = cache(_StepCounter)


def _stamp(weight: Tensor) -> tuple[int, ...]:
    return weight.data_ptr(), version_of(weight), _step_counter().steps, torch.is_inference_mode_enabled()


class SharedCasts:
    def __init__(self, casts: Casts, weight: Tensor) -> None:
        self.casts = casts
        self._stamp = _stamp(weight)
        self._gradient_version: int | None = None  # that the last backward pass has left

    def note_backward(self, weight: Tensor, _: Tensor) -> None:
        if weight.requires_grad and weight.is_leaf:
            self._gradient_version = 0 if weight.grad is None else version_of(weight.grad) + 1

    def are_of(self, weight: Tensor) -> bool:
        # All that shows of a step that is written by hand, through `data`, is that it clears the gradient.
        version = self._gradient_version
        cleared = version is not None and (weight.grad is None or version_of(weight.grad) != version)
        return self._stamp == _stamp(weight) and not cleared
