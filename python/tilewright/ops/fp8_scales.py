"""The scales of FP8 casts: from the current amax, or delayed, from a history of them."""

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, call_writing, fence, register_without_gradient, spare

_amax_out = torch.ops.tilewright.fp8_amax_out.default
_update = torch.ops.tilewright.fp8_update_scales.default
_fp8_amax = torch.ops.tilewright.fp8_amax.default
_fp8_scale_from_amax = torch.ops.tilewright.fp8_scale_from_amax.default


def fp8_amax(x: Tensor, amax: Tensor | None = None) -> Tensor:
    """The largest magnitude in ``x``, as one float32. NaN is left out, and an infinity counts.

    Args:
        amax: Becomes the larger of itself and that magnitude, and is returned. Saves the launch that clears a new one.

    Example:
        >>> fp8_amax(torch.tensor([1.0, torch.nan, -3.0])).item()
        3.0
    """
    if amax is None:
        if is_scripting():
            return torch.ops.tilewright.fp8_amax(x)
        return call(_fp8_amax, x)
    if is_scripting():
        torch.ops.tilewright.fp8_amax_out(x, amax)
    else:
        call_writing(_amax_out, [amax], x, amax)
    return amax


def fp8_scale_from_amax(
    amax: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, margin: int = 0, power_of_two: bool = False
) -> Tensor:
    """The scale that takes each ``amax`` to the largest value of ``dtype``, over ``2 ** margin``.

    It is capped at the largest float32, and is 1 where ``amax`` is not positive and finite.

    Args:
        amax: float32, of any shape.
        margin: Within -100..100.
        power_of_two: Rounds each scale down to a power of two.

    Example:
        >>> fp8_scale_from_amax(torch.tensor([7.0, 0.0, torch.inf])).tolist()
        [64.0, 1.0, 1.0]
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_scale_from_amax(amax, dtype, margin, power_of_two)
    return call(_fp8_scale_from_amax, amax, dtype, margin, power_of_two)


def fp8_update_scales(
    amaxes: list[Tensor],
    histories: list[Tensor],
    scales: list[Tensor],
    scale_invs: list[Tensor] | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    margin: int = 0,
    power_of_two: bool = False,
) -> None:
    """One step of delayed scaling, in place, with one launch for every 400 entries of the lists.

    Each amax enters the front of its history and is cleared, and the scale becomes :func:`fp8_scale_from_amax` of the
    history's largest entry. An amax of 0, from a layer that did not run, leaves the history and the scale as they were.
    So does one that is not finite, which therefore cannot spoil later steps.

    Args:
        amaxes: float32 tensors ``[N]``, each with its own ``N``; or of one element.
        histories: ``[N, H]``, newest first; or ``[H]`` for one element.
        scales: Shaped like ``amaxes``.
        scale_invs: Shaped like ``amaxes``. Each gets the reciprocal of a scale that is updated.

    Example:
        >>> amax, history, scale = torch.tensor(7.0), torch.tensor([14.0, 28.0]), torch.ones(())
        >>> fp8_update_scales([amax], [history], [scale])
        >>> amax.item(), history.tolist(), scale.item()
        (0.0, [7.0, 14.0], 32.0)
    """
    if is_scripting():
        fence(amaxes)
        torch.ops.tilewright.fp8_update_scales(
            list(amaxes), list(histories), list(scales), spare(scale_invs), dtype, margin, power_of_two
        )
        fence(amaxes)
    else:
        state = [amaxes, histories, scales, scale_invs]
        call_writing(_update, state, *state, dtype, margin, power_of_two)


register_without_gradient(_fp8_amax, lambda x: x.new_empty((), dtype=torch.float32))
register_without_gradient(_fp8_scale_from_amax, lambda amax, *args: amax.new_empty(amax.shape))
for _op in (_amax_out, _update):
    register_without_gradient(_op, lambda *args: None)
