"""torch.nn modules built on the operators."""

from .experts import Experts
from .ternary import TernaryEmbedding, TernaryLinear

__all__ = ["Experts", "TernaryEmbedding", "TernaryLinear"]
