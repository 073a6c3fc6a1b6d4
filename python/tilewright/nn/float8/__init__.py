"""Linear layers that train in FP8."""

from .convert import convert_to_float8, float8_microbatch, gains_from_float8
from .linear import Float8Linear

__all__ = ["Float8Linear", "convert_to_float8", "float8_microbatch", "gains_from_float8"]
