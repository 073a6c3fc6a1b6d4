"""The grouped GEMM of FP8 operands with blockwise scales."""

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, register_without_gradient

_segment_matmul_fp8 = torch.ops.tilewright.segment_matmul_fp8.default


def segment_matmul_fp8(
    inputs: Tensor,
    inputs_scale: Tensor,
    ptr: Tensor,
    other: Tensor,
    other_scale: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """:func:`segment_matmul` of operands from :func:`fp8_quantize_blockwise`, for inference: it has no gradient.

    A value is its data times its block's scale. Scales may have any strides, and groups need no padding.

    Args:
        inputs: ``[M, K]``, in float8_e4m3fn or float8_e4m3fnuz.
        inputs_scale: float32 ``[M, ceil(K / 128)]``.
        ptr: As for :func:`segment_matmul`.
        other: ``[G, K, N]``, in the dtype of ``inputs``. It is fastest as a transposed view of ``[G, N, K]``.
        other_scale: float32 ``[G, ceil(K / 128), ceil(N / 128)]``.
        out_dtype: bfloat16, float16 or float32.

    Returns:
        ``[M, N]``.

    Example:
        >>> from tilewright import fp8_quantize_blockwise
        >>> inputs = fp8_quantize_blockwise(torch.full((2, 256), 0.5))
        >>> data, scale = fp8_quantize_blockwise(torch.ones(1, 3, 256), block=(128, 128))
        >>> segment_matmul_fp8(*inputs, torch.tensor([0, 1]), data.mT, scale.mT).tolist()
        [[128.0, 128.0, 128.0], [0.0, 0.0, 0.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.segment_matmul_fp8(inputs, inputs_scale, ptr, other, other_scale, out_dtype)
    return call(_segment_matmul_fp8, inputs, inputs_scale, ptr, other, other_scale, out_dtype)


def _fake(
    inputs: Tensor,
    inputs_scale: Tensor,
    ptr: Tensor,
    other: Tensor,
    other_scale: Tensor,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], other.shape[-1], dtype=out_dtype or torch.bfloat16)


register_without_gradient(_segment_matmul_fp8, _fake)
