"""How each recipe casts the operands of a linear layer's three GEMMs, and multiplies them."""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.fp8_blockwise import fp8_dequantize, fp8_quantize_blockwise, fp8_quantize_blockwise_both
from ...ops.fp8_casts import quantize_per_tensor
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
    """As in 90 for Hopper, or 0 where no FP8 GEMM of NVIDIA's is to be used."""
    if not tensor.is_cuda or torch.version.hip or os.environ.get("TILEWRIGHT_KERNELS") == "portable":
        return 0
    properties = torch.cuda.get_device_properties(tensor.device)
    return 10 * properties.major + properties.minor


def _with_bias(out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Not in place: selective checkpointing may have kept the GEMM."""
    return (out if bias is None else out + bias).to(dtype)


def _scaled_gemm(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, fast: bool = False) -> Tensor:
    fused = None if bias is None or dtype == torch.float32 else bias.to(dtype)
    out = torch._scaled_mm(a[0], b[0].T, a[1], b[1].t(), fused, out_dtype=dtype, use_fast_accum=fast)
    return _with_bias(out, bias if fused is None else None, dtype)


class Recipe(ABC):
    # What the GEMMs need the counts of tokens and of features to be multiples of.
    token_multiple = feature_multiple = 16

    @abstractmethod
    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        """With `transposed`, of `x.T` as well."""

    def cast_with_sums(self, grad: Tensor) -> tuple[Casts, Tensor]:
        """Both casts of a gradient, and the sums of its columns."""
        return self.cast(grad, GRADIENT, True), grad.sum(0)

    def end_backward(self) -> None:  # noqa: B027
        """Follows the last cast of a layer's call."""

    def dequantize(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        return fp8_dequantize(*operand, dtype)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        """`a @ b.T + bias`. This form serves where there is no FP8 GEMM."""
        wide = torch.bfloat16 if a[0].is_cuda else torch.float32
        return _with_bias(self.dequantize(a, wide) @ self.dequantize(b, wide).T, bias, dtype)


class Current(Recipe):
    """One scale a tensor, from its own amax."""

    def quantize(self, x: Tensor, role: int, transposed: bool, with_sums: bool) -> tuple[Tensor, ...]:
        return quantize_per_tensor(x, PER_TENSOR_DTYPES[role], None, 0, transposed, with_sums)

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        data, data_t, _, scale_inv, _ = self.quantize(x, role, transposed, False)
        return Casts(data, scale_inv, data_t, scale_inv) if transposed else Casts(data, scale_inv)

    def cast_with_sums(self, grad: Tensor) -> tuple[Casts, Tensor]:
        data, data_t, sums, scale_inv, _ = self.quantize(grad, GRADIENT, True, True)
        return Casts(data, scale_inv, data_t, scale_inv), sums

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) < 89:
            return super().multiply(a, b, roles, dtype, bias)
        # The tensor cores' short accumulator is left alone only in the forward pass: gradients sum over more terms.
        return _scaled_gemm(a, b, dtype, bias, fast=GRADIENT not in roles)


def _cast_blocks(x: Tensor, block: tuple[int, int], transposed: bool) -> Casts:
    quantize = fp8_quantize_blockwise_both if transposed else fp8_quantize_blockwise
    # With powers of two, a value rounds alike in the two casts.
    return Casts(*quantize(x, torch.float8_e4m3fn, block, True))


class Rowwise(Recipe):
    """A scale for each row and each column of a GEMM."""

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        return _cast_blocks(x, (1, -1), transposed)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) < 89:
            return super().multiply(a, b, roles, dtype, bias)
        return _scaled_gemm(a, b, torch.bfloat16, bias, fast=GRADIENT not in roles).to(dtype)


class Blockwise(Recipe):
    """DeepSeek-V3's: a scale for 128 neighbours along K, and for 128 x 128 weights."""

    token_multiple = 128

    def cast(self, x: Tensor, role: int, transposed: bool) -> Casts:
        return _cast_blocks(x, (128 if role == WEIGHT else 1, 128), transposed)

    def multiply(
        self, a: Operand, b: Operand, roles: tuple[int, int], dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if _capability(a[0]) == 90 and WEIGHT in roles:
            ptr = torch.arange(2, device=a[0].device) * a[0].shape[0]
            return _with_bias(segment_matmul_fp8(*a, ptr, b[0].T[None], b[1].T[None], dtype), bias, dtype)
        if _capability(a[0]) == 90 and _CUBLAS_HAS_BLOCKS:
            return _scaled_gemm(a, b, torch.bfloat16, bias).to(dtype)
        return super().multiply(a, b, roles, dtype, bias)


class Mxfp8(Recipe):
    """A power of two for 32 neighbours along K. Only Blackwell multiplies that, with swizzled scales."""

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
        return _scaled_gemm(a, b, torch.bfloat16, bias).to(dtype)


STATELESS: dict[str, Recipe] = {"current": Current(), "rowwise": Rowwise(), "blockwise": Blockwise(), "mxfp8": Mxfp8()}
