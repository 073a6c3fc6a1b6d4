"""torch.nn modules built on the operators."""

from .experts import Experts, expert_parallel_parameters
from .float8 import Float8Linear, convert_to_float8, float8_microbatch, gains_from_float8
from .hetero_linear import HeteroLinear
from .ternary import TernaryEmbedding, TernaryLinear

__all__ = [
    "Experts",
    "Float8Linear",
    "HeteroLinear",
    "TernaryEmbedding",
    "TernaryLinear",
    "convert_to_float8",
    "expert_parallel_parameters",
    "float8_microbatch",
    "gains_from_float8",
]
