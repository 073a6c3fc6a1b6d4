"""Fast, bit-reproducible PyTorch kernels."""

from ._explain import H100, Explanation, Gpu, KernelChoice, explain
from .ops.gemm import grouped_matmul, segment_matmul
from .ops.library import LIBRARY_PATH

__version__ = "0.1.0"

__all__ = [
    "H100",
    "LIBRARY_PATH",
    "Explanation",
    "Gpu",
    "KernelChoice",
    "explain",
    "grouped_matmul",
    "segment_matmul",
]
