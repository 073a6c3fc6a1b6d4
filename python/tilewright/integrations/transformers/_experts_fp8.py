"""The experts of FP8 checkpoints, whose weights have a scale for each block of 128 x 128."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

from ...ops.fp8_blockwise import fp8_dequantize, fp8_quantize_blockwise
from ...ops.gemm import segment_matmul
from ...ops.moe_fp8 import segment_matmul_fp8
from ...ops.transforms import refuse_transforms
from ._experts import compose, projection_names

_BLOCK = 128


def fp8_experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    arguments = (module, hidden_states, top_k_index, top_k_weights)
    if module.activation_scheme == "static" or module.down_proj.element_size() > 1:
        # Of transformers' functions, only the eager one takes these.
        return inspect.unwrap(type(module).forward)(*arguments)
    if not all(_is_blockwise_fp8(module, name) for name in projection_names(module)):
        return ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](*arguments)
    return compose(_project, *arguments)


def _weight_and_scale(module: Any, name: str) -> tuple[Tensor, Tensor]:
    return getattr(module, name), getattr(module, f"{name}_scale_inv")


def _is_blockwise_fp8(module: Any, name: str) -> bool:
    weight, scale = _weight_and_scale(module, name)
    return (
        weight.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        and tuple(module.block_size or ()) == (_BLOCK, _BLOCK)
        and list(scale.shape[1:]) == [(size + _BLOCK - 1) // _BLOCK for size in weight.shape[1:]]
    )


def _project(module: Any, name: str, rows: Tensor, ptr: Tensor) -> Tensor:
    refuse_transforms("a layer of FP8 experts", rows)
    gemm = _FrozenGemm.apply if torch.is_grad_enabled() else _gemm
    return gemm(rows, ptr, *_weight_and_scale(module, name))


def _gemm(rows: Tensor, ptr: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    # A checkpoint whose scales are powers of two expects the same of its activations.
    quantized = fp8_quantize_blockwise(rows, weight.dtype, power_of_two=scale.dtype == torch.float8_e8m0fnu)
    return segment_matmul_fp8(*quantized, ptr, weight.mT, scale.float().mT, rows.dtype)


class _FrozenGemm(torch.autograd.Function):
    """Gives the rows the gradient that they would have without their rounding, so that earlier layers can train."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ptr: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(ptr, weight, scale)
        return _gemm(rows, ptr, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Not in forward: transformers creates them unfrozen, and inference without no_grad has to work.
        if any(ctx.needs_input_grad[2:]):
            raise NotImplementedError(
                "tilewright has no gradient for the weights and scales of FP8 experts; "
                "freeze them with requires_grad_(False)"
            )
        ptr, weight, scale = ctx.saved_tensors
        return segment_matmul(grad, ptr, fp8_dequantize(weight, scale.float(), grad.dtype)), None, None, None
