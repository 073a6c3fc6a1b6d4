"""The gated delta rule, and the short convolution in front of it. Both are for inference."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, call_writing, register_for_inference

_rule = torch.ops.tilewright.gated_delta_rule.default
_layer = torch.ops.tilewright._gated_delta_layer.default
_convolution = torch.ops.tilewright.causal_conv_silu.default


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each token and value head: ``S *= exp(g)``, ``S += outer(k, beta * (v - k @ S))``, ``out = scale * q @ S``.

    Args:
        q: ``[B, T, Hk, D]``, in bfloat16, float16 or float32. ``D`` is a multiple of 8, up to 256.
        k: Like ``q``.
        v: ``[B, T, Hv, Dv]``, in the same dtype. ``Dv`` is a multiple of 8. Head ``n`` reads key head
            ``n // (Hv / Hk)``.
        g: ``[B, T, Hv]``, the logarithm of the decay, in any of those dtypes.
        beta: Like ``g``.
        state: ``[B, Hv, D, Dv]`` in float32, or None for zeros. It is not changed.
        scale: ``D ** -0.5`` by default.
        normalize: First multiplies each head of ``q`` and ``k`` by ``rsqrt(sum of squares + 1e-6)``.

    Returns:
        The output, like ``v``, and the state after the last token.

    Example:
        >>> k = torch.eye(8)[[0, 1, 0]].view(1, 3, 1, 8)
        >>> q, v = torch.ones_like(k), torch.tensor([1.0, 2.0, 5.0]).view(1, 3, 1, 1).expand(1, 3, 1, 8)
        >>> out, state = gated_delta_rule(q, k, v, torch.zeros(1, 3, 1), torch.ones(1, 3, 1), scale=1.0)
        >>> out[0, :, 0, 0].tolist()  # the third token replaces the first one's value
        [1.0, 3.0, 7.0]
    """
    if is_scripting():
        return torch.ops.tilewright.gated_delta_rule(q, k, v, g, beta, state, scale, normalize)
    return call(_rule, q, k, v, g, beta, state, scale, normalize)


def gated_delta_layer(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, rates: Tensor, shifts: Tensor, state: Tensor
) -> Tensor:
    """The normalised rule with `rates * softplus(g + shifts)` and `sigmoid(beta)`, which updates `state` in place."""
    return call_writing(_layer, [state], q, k, v, g, beta, rates, shifts, state)


def causal_conv_silu(x: Tensor, weight: Tensor, state: Tensor | None = None) -> Tensor:
    """SiLU of a causal convolution of each channel by itself, in float32 and rounded once.

    Args:
        x: ``[B, T, C]``, in bfloat16, float16 or float32.
        weight: ``[C, taps]``, in any of those dtypes, with 1 to 4 taps. The last is for the newest token.
        state: ``[B, taps - 1, C]``, contiguous and in ``x``'s dtype: the tokens before ``x``. The call overwrites it
            with the last ones. None stands for zeros.

    Example:
        >>> state = torch.tensor([[[30.0]]])
        >>> causal_conv_silu(torch.tensor([[[20.0], [40.0]]]), torch.tensor([[2.0, 1.0]]), state).flatten().tolist()
        [80.0, 80.0]
        >>> state.item()
        40.0
    """
    if is_scripting():
        return torch.ops.tilewright.causal_conv_silu(x, weight, state)
    if state is None and torch.compiler.is_compiling():  # see call_writing
        state = x.new_zeros(x.shape[0], weight.shape[-1] - 1, x.shape[-1])
    return call_writing(_convolution, [state], x, weight, state)


def _layer_fake(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return v.new_empty(v.shape)


def _rule_fake(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(
        (*v.shape[:1], *v.shape[2:3], *q.shape[3:], *v.shape[3:]), dtype=torch.float32
    )


register_for_inference(_rule, _rule_fake)
register_for_inference(_layer, _layer_fake)
register_for_inference(_convolution, lambda x, *args, **kwargs: x.new_empty(x.shape))
