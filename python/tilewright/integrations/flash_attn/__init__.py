"""FlashAttention 2's functions, with their signatures and defaults. The gradients are always deterministic.

Example:
    >>> import torch
    >>> from tilewright.integrations.flash_attn import flash_attn_func  # was: from flash_attn import flash_attn_func
    >>> q = torch.randn(2, 100, 4, 64, dtype=torch.bfloat16)
    >>> flash_attn_func(q, q, q, 0.1, causal=True).shape
    torch.Size([2, 100, 4, 64])
"""

from ._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
