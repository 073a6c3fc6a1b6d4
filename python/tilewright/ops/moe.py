"""A mixture-of-experts layer in one call."""

from typing import Any

import torch
from torch import Tensor

from .library import (
    below_autograd,
    call,
    final_gradients,
    follow_autocast,
    register_function,
    register_without_gradient,
    tf32_allowed,
)

_experts = torch.ops.tilewright.moe_experts.default
_with_first = torch.ops.tilewright._moe_experts_with_first.default
_backward = torch.ops.tilewright._moe_experts_backward.default

_NO_SECOND_DERIVATIVE = "moe_experts has no second derivative; compose moe_dispatch, segment_matmul and moe_combine"


def moe_experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    allow_tf32: bool | None = None,
    recipe: str | None = None,
) -> Tensor:
    """Sends each token through its experts, and adds up their weighted results in float32, in slot order.

    With ``e = top_k_index[t, j]`` and ``gate, up = (gate_up[e] @ hidden[t] + gate_up_bias[e]).chunk(2)``, token ``t``
    gains ``top_k_weights[t, j] * (down[e] @ (activation(gate) * up) + down_bias[e])``.

    Args:
        hidden: ``[T, H]``, in bfloat16, float16, float32 or float64.
        top_k_index: ``[T, k]``, int32 or int64. An id of -1 or ``E`` adds nothing, whatever its weight. Any other
            outside ``0..E - 1`` raises on the CPU; on a GPU its token's result is NaN.
        top_k_weights: ``[T, k]``, in any of those four dtypes.
        gate_up: ``[E, 2I, H]``, with at most 8192 experts.
        down: ``[E, H, I]``.
        gate_up_bias: ``[E, 2I]``.
        down_bias: ``[E, H]``.
        activation: ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.
        limit: Clamps ``gate`` from above, and ``up`` on both sides.
        allow_tf32: As for :func:`segment_matmul`.
        recipe: ``"blockwise"`` runs every GEMM of both passes in FP8, with a scale for 128 activations and for
            128 x 128 weights. ``H`` and ``I`` must then be multiples of 16, and the dtype not float64.

    Returns:
        ``[T, H]``.

    Example:
        >>> gate_up, down = torch.tensor([[[20.0], [1.0]], [[20.0], [2.0]]]), torch.ones(2, 1, 1)
        >>> moe_experts(torch.ones(1, 1), torch.tensor([[1, 0]]), torch.tensor([[0.5, 0.25]]), gate_up, down).tolist()
        [[25.0]]
    """
    operands = (hidden, top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias)
    if torch.jit.is_scripting():
        return torch.ops.tilewright.moe_experts(*operands, activation, limit, allow_tf32, recipe)
    return call(_experts, *operands, activation, limit, tf32_allowed() if allow_tf32 is None else allow_tf32, recipe)


@torch.library.register_fake(_experts)
def _experts_fake(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(hidden.shape)


@torch.library.register_fake(_with_first)
def _with_first_fake(
    hidden: Tensor, top_k_index: Tensor, _: Tensor, gate_up: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    # The real kernel checks the rest, when the traced program runs.
    if gate_up.dim() != 3:
        raise RuntimeError(f"moe_experts: gate_up must be 3-D [E, 2I, H], got shape {list(gate_up.shape)}")
    out, rows, cols = hidden.new_empty(hidden.shape), top_k_index.numel(), gate_up.shape[1]
    if "blockwise" not in [each for each in rest if isinstance(each, str)]:
        return out, hidden.new_empty(rows, cols), None
    scales = hidden.new_empty((cols + 127) // 128, rows, dtype=torch.float32).T
    return out, hidden.new_empty(rows, cols, dtype=torch.float8_e4m3fn), scales


def _backward_fake(
    grad: Tensor,
    first: Tensor,
    first_scales: Tensor | None,
    hidden: Tensor | None,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *options: Any,
) -> tuple[Tensor | None, ...]:
    wanted = [*options[-5:-3], hidden is not None, *options[-3:]]
    shapes = [grad.shape, top_k_weights.shape, gate_up.shape, down.shape, gate_up.shape[:2], down.shape[:2]]
    models = [grad, top_k_weights, grad, grad, grad, grad]
    return tuple(
        model.new_empty(shape) if needed else None for model, shape, needed in zip(models, shapes, wanted, strict=True)
    )


class MoeExperts(torch.autograd.Function):
    """Keeps no result but the first GEMM's: sorting again takes microseconds.

    That is a result here too, which makes it the marker of `final_gradients`.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        hidden, top_k_index, top_k_weights, gate_up, down, _, down_bias, activation, limit, allow_tf32, _ = args
        wants_hidden, _, wants_weights, wants_gate_up, *wants_rest = ctx.needs_input_grad[:7]
        out, first, first_scales = below_autograd(_with_first, *args)
        kept_hidden = hidden if wants_gate_up else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(first, first_scales, kept_hidden, top_k_index, top_k_weights, gate_up, down, down_bias)
        ctx.options = (activation, limit, bool(allow_tf32), wants_hidden, wants_weights, *wants_rest)
        return out, first

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        gradients = call(_backward, grad, *saved, *ctx.options)
        grad_hidden, *others = final_gradients(gradients, _NO_SECOND_DERIVATIVE, grad, saved[0])
        return grad_hidden, None, *others, None, None, None, None


register_without_gradient(_backward, _backward_fake)
register_function(_experts, MoeExperts, lambda apply, *args: apply(*args)[0])
follow_autocast(_experts, keep="top_k_weights")
