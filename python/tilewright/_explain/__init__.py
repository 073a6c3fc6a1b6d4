"""Asks the kernel planners, which need no GPU, what a call would run."""

from collections.abc import Callable
from typing import Any

from . import attention, fp8, gemm, hadamard, moe, mxfp8, ternary
from .plans import Explanation, Gpu

_EXPLAINERS = {
    name: explainer
    for family in (gemm, moe, fp8, mxfp8, hadamard, ternary, attention)
    for name, explainer in family.EXPLAINERS.items()
}


def explain(op: Callable[..., Any] | str, *args: Any, gpu: Gpu | None = None, **kwargs: Any) -> Explanation:
    """Tells which kernels ``op(*args, **kwargs)`` gets, without running it.

    Args:
        op: An operator, or its name.
        gpu: Plans for this GPU in place of the tensors' device. The tensors may then be meta tensors.

    Example:
        >>> import torch
        >>> from tilewright import H100, segment_matmul
        >>> inputs = torch.empty(100_000, 64, dtype=torch.bfloat16, device="meta")
        >>> other = inputs.new_empty(50, 64, 64)
        >>> print(explain(segment_matmul, inputs, torch.arange(51), other, gpu=H100))
        forward:         resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        input gradient:  resident_sm90, bf16, tile 128x64, 132 blocks, 0.0 MiB workspace
        weight gradient: warp_specialised_sm90, bf16, tile 256x128, 132 blocks, 4.1 MiB workspace
        both gradients:  fused_sm90, bf16, tile 64x64, 132 blocks, 4.1 MiB workspace
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", repr(op)).removesuffix(".default")
    if name not in _EXPLAINERS:
        raise ValueError(f"explain: op must be one of {', '.join(_EXPLAINERS)}, got {name!r}")
    if gpu is not None and ((gpu.capability < 80 and not gpu.amd) or gpu.multiprocessors < 2):
        raise ValueError(f"explain: gpu must have capability 80 or more and 2 multiprocessors or more, got {gpu}")
    return _EXPLAINERS[name](gpu, *args, **kwargs)
