"""The switch under which a token's bits do not depend on its batch."""

from dataclasses import dataclass
from typing import Any

import torch

from .torch_private import constant_when_compiled, emulate_precision_casts


@dataclass
class _Switch:
    is_on: bool = False
    casts_were_emulated: bool | None = None  # Inductor's own setting, while ours is in its place


_switch = _Switch()  # an instance, since torch 2.11 would compile a class's attribute in for good


def is_batch_invariant() -> bool:
    """Whether :class:`batch_invariant` is on.

    Example:
        >>> is_batch_invariant()
        False
    """
    return _switch.is_on


def _turn(on: bool) -> None:
    torch.ops.tilewright._set_batch_invariant(on)
    _switch.is_on = on
    if not on and _switch.casts_were_emulated is not None:
        emulate_precision_casts(_switch.casts_were_emulated)
        _switch.casts_were_emulated = None


class batch_invariant:
    """Makes a token's forward result depend only on that token and on those that it attends to.

    It takes effect at once and in every thread. A ``with`` statement turns it back at its end. An operator that cannot
    keep the promise raises meanwhile.

    Example:
        >>> from tilewright import attention
        >>> q, k, v = torch.randn(3, 1, 300, 2, 64)
        >>> with batch_invariant():
        ...     prefilled, decoded = attention(q, k, v, causal=True), attention(q[:, -1:], k, v)
        >>> torch.equal(prefilled[:, -1:], decoded)
        True
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"batch_invariant: enabled must be a bool, got {enabled!r}")
        self._enabled, self._was_on = enabled, _switch.is_on
        _turn(enabled)

    def __enter__(self) -> None:
        _turn(self._enabled)

    def __exit__(self, *_: Any) -> None:
        _turn(self._was_on)


@constant_when_compiled
def _round_as_eager_code_does() -> None:
    """Inductor would skip the roundings between the operations that it fuses, and fuses otherwise for other shapes."""
    before = emulate_precision_casts(True)
    if _switch.casts_were_emulated is None:
        _switch.casts_were_emulated = before


def compile_for_the_switch() -> None:
    """Reading it makes the compiler trace again when it changes, so that no CUDA graph replays the other kernels."""
    if _switch.is_on:
        _round_as_eager_code_does()
