"""What a call of a layer tells its operators, and the casts that they return."""

from typing import NamedTuple

from torch import Tensor

from ...ops.float8_linear import float8_cast
from ...ops.library import call

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")


class Casts(NamedTuple):
    """A per-tensor cast's transpose has no scales of its own."""

    codes: Tensor
    scales: Tensor
    codes_t: Tensor | None = None
    scales_t: Tensor | None = None

    def kept(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the backward operator needs: the transposed cast, or else the values to make it from."""
        if self.codes_t is None:
            return values, self.scales
        return self.codes_t, self.scales if self.scales_t is None else self.scales_t


class Recipe(NamedTuple):
    name: str
    guesses: Tensor | None = None  # at the scales of the input, the weight and the output's gradient
    margin: int = 0

    def cast(self, x: Tensor, is_weight: bool, transposed: bool) -> Casts:
        return Casts(*call(float8_cast, x, is_weight, *self, transposed))
