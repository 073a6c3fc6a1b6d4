"""A linear layer's three GEMMs, on a recipe's casts."""

from typing import Any

import torch
from torch import Tensor

from ...ops.library import final_gradients
from ._recipes import GRADIENT, INPUT, WEIGHT, Casts, Recipe


def gemm(recipe: Recipe, x: Casts, weight: Casts, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return recipe.multiply((x.data, x.scale_inv), (weight.data, weight.scale_inv), (INPUT, WEIGHT), dtype, bias)


class Float8Gemms(torch.autograd.Function):
    """Keeps transposed casts, a byte for each element. Without the weight's, it casts the weight again.

    The second result is the marker of `final_gradients`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype, of_weight: Casts
    ) -> tuple[Tensor, Tensor]:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        of_x, marker = recipe.cast(x, INPUT, wants_weight), x.new_empty(0)
        to_recast = weight if wants_x and of_weight.data_t is None else None
        ctx.save_for_backward(of_x.data_t, of_x.scale_inv_t, of_weight.data_t, of_weight.scale_inv_t, to_recast, marker)
        ctx.recipe, ctx.dtypes = recipe, (x.dtype, weight.dtype)
        # torch 2.11 compiles zero gradients if the result is also an earlier step's, as after an idle `to`.
        return gemm(recipe, of_x, of_weight, bias, dtype).detach(), marker

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_scale, weight_t, weight_scale, to_recast, marker = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        recipe, (x_dtype, weight_dtype) = ctx.recipe, ctx.dtypes
        if to_recast is not None:
            weight_t, weight_scale = recipe.cast(to_recast, WEIGHT, True)[2:]
        casts, grad_bias = (
            recipe.cast_with_sums(grad) if wants_bias else (recipe.cast(grad, GRADIENT, wants_weight), None)
        )
        grad_x = grad_weight = None
        if wants_x:
            grad_x = recipe.multiply(casts[:2], (weight_t, weight_scale), (GRADIENT, WEIGHT), x_dtype, None)
        if wants_weight:
            grad_weight = recipe.multiply(casts[2:], (x_t, x_scale), (GRADIENT, INPUT), weight_dtype, None)
        recipe.end_backward()
        message = "Float8Linear has no second derivative; leave this layer out with convert_to_float8's filter"
        return *final_gradients([grad_x, grad_weight, grad_bias], message, grad, marker), None, None, None
