"""A mixture-of-experts layer in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .gemm import is_transposed
from .library import (
    below_autograd,
    call,
    final_gradients,
    follow_autocast,
    register_as_last_derivative,
    register_function,
    register_without_gradient,
    registrations,
    tf32_allowed,
)
from .moe_routing import moe_combine
from .torch_private import arguments_of

_experts = torch.ops.tilewright.moe_experts.default
_with_first = torch.ops.tilewright._moe_experts_with_first.default
_down_backward = torch.ops.tilewright._moe_down_backward.default
_gate_up_backward = torch.ops.tilewright._moe_gate_up_backward.default
_fp8_backward = torch.ops.tilewright._moe_fp8_backward.default
_fp8_gate_up_gradient = torch.ops.tilewright._moe_fp8_gate_up_gradient.default

registrations.define(
    "_moe_experts_backward(Tensor grad, int wanted, Tensor hidden, Tensor top_k_index, Tensor top_k_weights, "
    "Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, str activation, float? limit, "
    "bool? allow_tf32, str? recipe, bool interleaved) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
_whole_backward = torch.ops.tilewright._moe_experts_backward.default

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
    interleaved: bool = False,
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
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, or ``"gpt_oss"`` for
            ``gate * sigmoid(1.702 * gate) * (up + 1)``.
        limit: Clamps ``gate`` from above, and ``up`` on both sides.
        allow_tf32: As for :func:`segment_matmul`.
        recipe: ``"blockwise"`` runs every GEMM of both passes in FP8, with a scale for 128 activations and for
            128 x 128 weights. ``H`` and ``I`` must then be multiples of 16, and the dtype not float64.
        interleaved: The rows of ``gate_up`` alternate between a gate and its up projection.

    Returns:
        ``[T, H]``.

    Example:
        >>> gate_up, down = torch.tensor([[[20.0], [1.0]], [[20.0], [2.0]]]), torch.ones(2, 1, 1)
        >>> moe_experts(torch.ones(1, 1), torch.tensor([[1, 0]]), torch.tensor([[0.5, 0.25]]), gate_up, down).tolist()
        [[25.0]]
    """
    operands = (hidden, top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias)
    if is_scripting():
        return torch.ops.tilewright.moe_experts(*operands, activation, limit, allow_tf32, recipe, interleaved)
    return call(
        _experts,
        *operands,
        activation,
        limit,
        tf32_allowed(allow_tf32, hidden),
        recipe,
        interleaved,
    )


@torch.library.register_fake(_experts)
def _experts_fake(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(hidden.shape)


@torch.library.register_fake(_with_first)
def _with_first_fake(*args: Any) -> tuple[Tensor | None, ...]:
    given = dict(zip(arguments_of(_with_first), args, strict=False))
    hidden, gate_up = given["hidden"], given["gate_up"]
    # The real kernel checks the rest, when the traced program runs.
    if gate_up.dim() != 3:
        raise RuntimeError(f"moe_experts: gate_up must be 3-D [E, 2I, H], got shape {list(gate_up.shape)}")
    out, rows, cols = hidden.new_empty(hidden.shape), given["top_k_index"].numel(), gate_up.shape[1]
    if given.get("recipe") is None:
        return out, hidden.new_empty(rows, cols), None
    return out, *_cast_fake(hidden, rows, cols)


def _cast_fake(like: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    scales = like.new_empty((cols + 127) // 128, rows, dtype=torch.float32).T
    return like.new_empty(rows, cols, dtype=torch.float8_e4m3fn), scales


def _gradients_fake(
    tokens: Tensor, _: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor, *options: Any
) -> list[Tensor | None]:
    """Of hidden, top_k_weights, gate_up, down and the two biases. The last option has a bit for each that is wanted."""
    gradients = [
        tokens.new_empty(tokens.shape),
        top_k_weights.new_empty(top_k_weights.shape),
        *(
            each.new_empty(each.mT.shape).mT if is_transposed(each) else each.new_empty(each.shape)
            for each in (gate_up, down)
        ),
        *(each.new_empty(each.shape[:2]) for each in (gate_up, down)),
    ]
    return [gradient if options[-1] >> place & 1 else None for place, gradient in enumerate(gradients)]


def _fp8_backward_fake(grad: Tensor, first: Tensor, _: Tensor, *layer: Any) -> tuple[Tensor | None, ...]:
    of_hidden, of_weights, of_gate_up, *others = _gradients_fake(grad, *layer)
    (rows, cols), top_k_index, experts = first.shape, layer[0], layer[2].shape[0]
    of_rows = None if of_hidden is None else grad.new_empty(rows, grad.shape[1])
    columns = (None, None) if of_gate_up is None else _cast_fake(grad, cols, (rows // 128 + experts) * 128)
    return of_rows, top_k_index.new_empty(top_k_index.shape, dtype=torch.int32), *columns, of_weights, *others


def _wanted(ctx: Any) -> int:
    return sum(each << place for place, each in enumerate([ctx.needs_input_grad[0], *ctx.needs_input_grad[2:7]]))


def _layer(args: tuple[Any, ...], wanted: int) -> tuple[Any, ...]:
    """The last arguments of the backward operators, from those of the forward one. The first five are tensors."""
    _, top_k_index, top_k_weights, gate_up, down, _, down_bias, activation, limit, allow_tf32, _, interleaved = args
    return (
        top_k_index,
        top_k_weights,
        gate_up,
        down,
        down_bias,
        activation,
        limit,
        bool(allow_tf32),
        interleaved,
        wanted,
    )


def _gradients(
    grad: Tensor, kept: list[Tensor | None], hidden: Tensor | None, layer: tuple[Any, ...], release: Callable[[], None]
) -> list[Tensor | None]:
    """In steps, so that all that can be freed is gone before gate_up's gradient, the largest, is allocated.

    `kept` holds the first GEMM's result and its scales. It is emptied, and `release` drops the caller's hold on them.
    """
    gradients: list[Any] = [None] * 6
    if kept[1] is None:
        grad_first, *gradients[1::2] = call(_down_backward, grad, kept[0], *layer)
        kept.clear()
        release()
        gradients[::2] = call(_gate_up_backward, grad if hidden is None else hidden, grad_first, *layer)
        return gradients
    rows, positions, codes, scales, gradients[1], *gradients[3:] = call(_fp8_backward, grad, *kept, *layer)
    kept.clear()
    release()
    if rows is not None:
        gradients[0], rows = moe_combine(rows, positions), None
    if codes is not None:
        gradients[2] = call(_fp8_gate_up_gradient, hidden, codes, scales, *layer)
    return gradients


class MoeExperts(torch.autograd.Function):
    """Keeps no result but the first GEMM's: sorting again takes microseconds.

    The second result is the marker of `final_gradients`.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, *kept = below_autograd(_with_first, *args)
        layer, marker = _layer(args, _wanted(ctx)), out.new_empty(0)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(marker, args[0] if ctx.needs_input_grad[3] else None, *layer[:5], *kept)
        ctx.options = layer[5:]
        return out, marker

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        marker, hidden, *layer = ctx.saved_tensors
        kept, layer[5:] = layer[5:], ctx.options
        gradients = _gradients(grad, kept, hidden, tuple(layer), ctx.maybe_clear_saved_tensors)
        grad_hidden, *others = final_gradients(gradients, _NO_SECOND_DERIVATIVE, grad, marker)
        return grad_hidden, None, *others, None, None, None, None, None


class TransformedMoeExperts(torch.autograd.Function):
    """Under vmap the two passes may sort the rows differently, so the backward pass repeats the forward one."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor]:
        ctx.save_for_backward(*args[:7])
        ctx.options = args[7:]
        return (below_autograd(_experts, *args),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *others = _whole_backward(grad, _wanted(ctx), *ctx.saved_tensors, *ctx.options)
        return grad_hidden, None, *others, None, None, None, None, None


def _repeat_and_differentiate(grad: Tensor, wanted: int, *args: Any) -> tuple[Tensor | None, ...]:
    return tuple(_gradients(grad, list(_with_first(*args)[1:]), args[0], _layer(args, wanted), lambda: None))


register_without_gradient(
    _down_backward, lambda grad, first, *layer: (first.new_empty(first.shape), *_gradients_fake(grad, *layer)[1::2])
)
register_without_gradient(_gate_up_backward, lambda tokens, _, *layer: tuple(_gradients_fake(tokens, *layer)[::2]))
register_without_gradient(_fp8_backward, _fp8_backward_fake)
register_without_gradient(_fp8_gate_up_gradient, lambda hidden, *rest: _gradients_fake(hidden, *rest[2:])[2])
registrations.impl(_whole_backward, _repeat_and_differentiate, "CompositeExplicitAutograd")
register_as_last_derivative(_whole_backward, _NO_SECOND_DERIVATIVE)
register_function(_experts, MoeExperts, lambda apply, *args: apply(*args)[0], TransformedMoeExperts)
follow_autocast(_experts, keep="top_k_weights")
