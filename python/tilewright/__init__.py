"""Fast, bit-reproducible PyTorch kernels."""

from . import nn
from ._explain import H100, Explanation, Gpu, KernelChoice, explain
from .ops.attention import (
    attention,
    attention_paged,
    attention_paged_with_lse,
    attention_varlen,
    attention_varlen_with_lse,
    attention_with_lse,
)
from .ops.delta import causal_conv_silu, gated_delta_rule
from .ops.fp8_blockwise import fp8_dequantize, fp8_quantize_blockwise, fp8_quantize_blockwise_both
from .ops.fp8_casts import (
    fp8_cast,
    fp8_cast_transpose,
    fp8_cast_transpose_dact_dbias,
    fp8_cast_transpose_dbias,
    fp8_multi_cast_transpose,
    transpose,
)
from .ops.fp8_scales import fp8_amax, fp8_scale_from_amax, fp8_update_scales
from .ops.gather_sum import gather_sum
from .ops.gemm import segment_matmul
from .ops.gemm_lists import grouped_matmul
from .ops.hadamard import add_rms_norm_hadamard, hadamard, rms_norm, rms_norm_hadamard, swiglu, swiglu_hadamard
from .ops.invariance import batch_invariant, is_batch_invariant
from .ops.library import LIBRARY_PATH
from .ops.linear import linear
from .ops.moe import moe_experts
from .ops.moe_fp8 import segment_matmul_fp8
from .ops.moe_routing import moe_combine, moe_dispatch
from .ops.mxfp8 import mxfp8_dequantize, mxfp8_quantize, mxfp8_quantize_both
from .ops.mxfp8_fused import (
    mxfp8_quantize_both_dbias,
    mxfp8_quantize_both_gated,
    mxfp8_quantize_both_gated_backward,
    mxfp8_quantize_dbias,
    mxfp8_quantize_gated,
    mxfp8_quantize_gated_backward,
)
from .ops.ternary import pq2_dequantize, pq2_embedding, pq2_linear, pq2_quantize

__version__ = "0.2.0"

__all__ = [
    "H100",
    "LIBRARY_PATH",
    "Explanation",
    "Gpu",
    "KernelChoice",
    "add_rms_norm_hadamard",
    "attention",
    "attention_paged",
    "attention_paged_with_lse",
    "attention_varlen",
    "attention_varlen_with_lse",
    "attention_with_lse",
    "batch_invariant",
    "causal_conv_silu",
    "explain",
    "fp8_amax",
    "fp8_cast",
    "fp8_cast_transpose",
    "fp8_cast_transpose_dact_dbias",
    "fp8_cast_transpose_dbias",
    "fp8_dequantize",
    "fp8_multi_cast_transpose",
    "fp8_quantize_blockwise",
    "fp8_quantize_blockwise_both",
    "fp8_scale_from_amax",
    "fp8_update_scales",
    "gated_delta_rule",
    "gather_sum",
    "grouped_matmul",
    "hadamard",
    "is_batch_invariant",
    "linear",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "mxfp8_dequantize",
    "mxfp8_quantize",
    "mxfp8_quantize_both",
    "mxfp8_quantize_both_dbias",
    "mxfp8_quantize_both_gated",
    "mxfp8_quantize_both_gated_backward",
    "mxfp8_quantize_dbias",
    "mxfp8_quantize_gated",
    "mxfp8_quantize_gated_backward",
    "nn",
    "pq2_dequantize",
    "pq2_embedding",
    "pq2_linear",
    "pq2_quantize",
    "rms_norm",
    "rms_norm_hadamard",
    "segment_matmul",
    "segment_matmul_fp8",
    "swiglu",
    "swiglu_hadamard",
    "transpose",
]
