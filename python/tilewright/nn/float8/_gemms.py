"""A linear layer's three GEMMs, and what they keep between the passes."""

from typing import Any

import torch
from torch import Tensor

from ...ops.float8_linear import PER_TENSOR, float8_linear, float8_linear_backward
from ...ops.library import call, final_gradients
from ...ops.torch_private import version_of
from ._delayed import History
from ._recipes import Casts, Recipe
from ._shared_input import SharedInput

_NO_SECOND_DERIVATIVE = "Float8Linear has no second derivative; leave this layer out with convert_to_float8's filter"


def _operand(values: Tensor, casts: Casts | None) -> tuple[Tensor, Tensor | None]:
    return (values, None) if casts is None else (casts.codes, casts.scales)


def infer(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, recipe: Recipe, of_weight: Casts | None
) -> Tensor:
    return call(float8_linear, x, None, *_operand(weight, of_weight), bias, dtype, *recipe, False, False)[0]


class Float8Gemms(torch.autograd.Function):
    """Keeps the input's transposed cast, a byte for each element, in its place. What lives until the backward pass
    anyway is cast again there: the weight, and an input that is a leaf.

    The second result is the marker of `final_gradients`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        recipe: Recipe,
        of_weight: Casts | None,
        history: History | None,
    ) -> tuple[Tensor, Tensor]:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        transposed, of_x = wants_weight, None
        if torch.compiler.is_compiling():  # which merges equal casts itself
            of_x = recipe.cast(x, False, transposed)
        elif wants_weight and not x.is_inference():
            transposed, of_x = not (wants_x and x.is_leaf), SharedInput.take(x, weight, recipe)
        out, *made, weight_scales = call(
            float8_linear, *_operand(x, of_x), *_operand(weight, of_weight), bias, dtype, *recipe, True, transposed
        )
        if of_x is None:
            of_x = Casts(*made)
            if wants_weight and not x.is_inference():
                SharedInput.latest = SharedInput(x, weight, recipe, of_x, ctx)

        kept_x, x_scales = of_x.kept(x)
        if recipe.name in PER_TENSOR:
            weight_scales = weight_scales if of_weight is None else of_weight.scales
        elif of_x.codes_t is None:  # the other recipes cast again from the values alone
            x_scales = None
        marker = out.new_empty(0)
        ctx.save_for_backward(
            kept_x if wants_weight else None, x_scales, weight if wants_x else None, weight_scales, marker
        )
        # Not among those: checkpointing may repeat the call without the micro-batches' casts, and must then save alike.
        ctx.weight_casts = of_weight.kept(weight) if wants_x and of_weight and of_weight.codes_t is not None else None
        ctx.options = recipe, history, x.dtype, weight.dtype, weight.shape[1]
        return out, marker

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scales, weight, weight_scales, marker = ctx.saved_tensors
        recipe, history, x_dtype, weight_dtype, in_features = ctx.options
        of_weight = ctx.weight_casts or (weight, weight_scales)
        *gradients, grad_scales = call(
            float8_linear_backward,
            grad,
            x,
            x_scales,
            weight_dtype,
            *of_weight,
            x_dtype,
            *recipe,
            in_features,
            ctx.needs_input_grad[2],
        )
        if not torch.compiler.is_compiling():
            SharedInput.forget()
            if gradients[1] is not None and version_of(gradients[1]):  # micro-batches tell a step by its count from 0
                gradients[1] = gradients[1].data
        if history is not None:
            history.record([x_scales, weight_scales, grad_scales])
        return *final_gradients(gradients, _NO_SECOND_DERIVATIVE, grad, marker), None, None, None, None
