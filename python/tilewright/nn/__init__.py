"""torch.nn modules built on the operators."""

from .ternary import TernaryEmbedding, TernaryLinear

__all__ = ["TernaryEmbedding", "TernaryLinear"]
