"""How each recipe casts the operands of a linear layer's three products, and multiplies them."""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.fp8_blockwise import fp8_dequantize, fp8_quantize_blockwise, fp8_quantize_blockwise_both
from ...ops.fp8_casts import fp8_cast, fp8_cast_transpose, fp8_cast_transpose_dbias
from ...ops.fp8_scales import fp8_amax, fp8_scale_from_amax
from ...ops.moe_fp8 import segment_matmul_fp8
from ...ops.mxfp8 import mxfp8_dequantize, mxfp8_quantize, mxfp8_quantize_both
from ...ops.mxfp8_fused import mxfp8_quantize_both_dbias

# The roles of a cast.
INPUT, WEIGHT, GRADIENT = range(3)
PER_TENSOR_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)

_CUBLAS_HAS_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)

Operand = tuple[Tensor, Tensor]  # the data, and what it is to be multiplied by


class Casts(NamedTuple):
    data: Tensor
    scale_inv: Tensor
    data_t: Tensor | None = None
    scale_inv_t: Tensor | None = None


def _capability(tensor: Tensor) -> int:
    """As in 90 for Hopper, or 0 where no FP8 product of NVIDIA's is to be used."""
    if not tensor.is_cuda or torch.version.hip or os.environ.get("TILEWRIGHT_KERNELS") == "portable":
        return 0
    properties = torch.cuda.get_device_properties(tensor.device)
    return 10 * properties.major + properties.minor


def _with_bias(out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (out if bias is None else out.to(torch.promote_types(out.dtype, dtype)).add_(bias)).to(dtype)


def _scaled_product(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, fast: bool = False) -> Tensor:
    fused = None if bias is None or dtype == torch.float32 else bias.to(dtype)
    out = torch._scaled_mm(a[0], b[0].T, a[1], b[1].t(), fused, out_dtype=dtype, use_fast_accum=fast)
    return _with_bias(out, bias if fused is None else None, dtype)


class Recipe(ABC):
    # What the products need the counts of tokens and of features to be multiples of.
    token_multiple = feature_multiple = 16

    @abstractmethod
    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        """With `transposed`, of `x.T` as well."""

    def cast_with_sums(self, grad: Tensor) -> tuple[Casts, Tensor]:
        """Both casts of a gradient, and the sums of its columns."""
        return self.cast(grad, GRADIENT, True), grad.sum(0)

    def recast(self, weight: Tensor, earlier: Casts, noop: Tensor | None) -> Casts:
        """Both casts of a weight. If `noop` holds 1, it is the same as for the `earlier` ones."""
        return self.cast(weight, WEIGHT, True)

    def end_backward(self) -> None:  # noqa: B027
        """Follows the last cast of a layer's call."""

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        return fp8_dequantize(*operand, dtype)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        """`a @ b.T + bias`. This form serves where there is no FP8 product."""
        wide = torch.bfloat16 if a[0].is_cuda else torch.float32
        return _with_bias(self.dequantize(a, wide) @ self.dequantize(b, wide).T, bias, dtype)


class Current(Recipe):
    """One scale a tensor, from its own amax."""

    def scale_and_amax(self, x: Tensor, role: int) -> tuple[Tensor, Tensor, Tensor, bool]:
        """The scale, its reciprocal, the amax, and whether the cast has yet to measure that."""
        amax = fp8_amax(x)
        scale = fp8_scale_from_amax(amax, PER_TENSOR_DTYPES[role])
        return scale, scale.reciprocal(), amax, False

    @staticmethod
    def flagged(scale_inv: Tensor, amax: Tensor) -> Tensor:
        """The cast saturates an infinity, which would hide it from the caller. This is NaN then."""
        return torch.add(scale_inv, amax, alpha=0)

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        scale, scale_inv, amax, measure = self.scale_and_amax(x, role)
        arguments = (x, scale, PER_TENSOR_DTYPES[role], amax if measure else None)
        data, data_t = fp8_cast_transpose(*arguments) if transposed else (fp8_cast(*arguments), None)
        scale_inv = self.flagged(scale_inv, amax)
        return Casts(data, scale_inv, data_t, scale_inv if transposed else None)

    def cast_with_sums(self, grad: Tensor) -> tuple[Casts, Tensor]:
        scale, scale_inv, amax, measure = self.scale_and_amax(grad, GRADIENT)
        dtype = PER_TENSOR_DTYPES[GRADIENT]
        data, data_t, sums = fp8_cast_transpose_dbias(grad, scale, dtype, amax if measure else None)
        scale_inv = self.flagged(scale_inv, amax)
        return Casts(data, scale_inv, data_t, scale_inv), sums

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) < 89:
            return super().multiply(a, b, roles, dtype, bias)
        # The tensor cores' short accumulator is left alone only in the forward pass: gradients sum over more terms.
        return _scaled_product(a, b, dtype, bias, fast=GRADIENT not in roles)


def _cast_blocks(x: Tensor, block: tuple[int, int], transposed: bool) -> Casts:
    quantize = fp8_quantize_blockwise_both if transposed else fp8_quantize_blockwise
    # With powers of two, a value rounds alike in the two casts.
    return Casts(*quantize(x, torch.float8_e4m3fn, block, True))


class Rowwise(Recipe):
    """A scale for each row and each column of a product."""

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        return _cast_blocks(x, (1, -1), transposed)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) < 89:
            return super().multiply(a, b, roles, dtype, bias)
        return _scaled_product(a, b, torch.bfloat16, bias, fast=GRADIENT not in roles).to(dtype)


class Blockwise(Recipe):
    """DeepSeek-V3's: a scale for 128 neighbours along a sum, and for 128 x 128 weights."""

    token_multiple = 128

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        return _cast_blocks(x, (128 if role == WEIGHT else 1, 128), transposed)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) == 90 and WEIGHT in roles:
            rows = a[0].shape[0]
            ptr = torch.arange(0, rows + 1, rows, device=a[0].device)
            return _with_bias(segment_matmul_fp8(*a, ptr, b[0].T[None], b[1].T[None], dtype), bias, dtype)
        if _capability(a[0]) == 90 and _CUBLAS_HAS_BLOCKS:
            return _scaled_product(a, b, torch.bfloat16, bias).to(dtype)
        return super().multiply(a, b, roles, dtype, bias)


class Mxfp8(Recipe):
    """A power of two for 32 neighbours along a sum. Only Blackwell multiplies that, with swizzled scales."""

    token_multiple = feature_multiple = 32

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        quantize = mxfp8_quantize_both if transposed else mxfp8_quantize
        return Casts(*quantize(x, swizzle=_capability(x) >= 100))

    def cast_with_sums(self, grad: Tensor) -> tuple[Casts, Tensor]:
        *casts, sums = mxfp8_quantize_both_dbias(grad, swizzle=_capability(grad) >= 100)
        return Casts(*casts), sums

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        return mxfp8_dequantize(*operand, dtype)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) < 100:
            return super().multiply(a, b, roles, dtype, bias)
        return _scaled_product(a, b, torch.bfloat16, bias).to(dtype)


STATELESS: dict[str, Recipe] = {"current": Current(), "rowwise": Rowwise(), "blockwise": Blockwise(), "mxfp8": Mxfp8()}
