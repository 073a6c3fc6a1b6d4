"""What a reference says of a result. A plain tensor stands for its own bits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.helpers.accuracy import error_bound, largest


def finite(tensor):
    return tensor.nan_to_num(0, 0, 0)


def all_finite(*tensors):
    """Much quicker than isfinite. It may say no if a sum overflows."""
    return all(math.isfinite(tensor.sum()) for tensor in tensors)


@dataclass
class Near:
    """Within `bound` of `exact`, and finite just where that is."""

    exact: torch.Tensor
    dtype: torch.dtype
    bound: float = 0.0

    @classmethod
    def by_error_rule(cls, exact, baseline, magnitude, allowance=2**-20):
        rule = exact, baseline, magnitude
        if not all_finite(*rule):
            baseline = baseline.where(exact.isfinite() & baseline.isfinite(), finite(exact).to(baseline.dtype))
            rule = finite(exact), baseline, finite(magnitude)
        limits = torch.finfo(baseline.dtype)
        subnormal_rounding = limits.tiny * limits.eps
        return cls(exact, baseline.dtype, error_bound(*rule, allowance) + subnormal_rounding)

    def error(self, actual):
        assert (actual.shape, actual.dtype) == (self.exact.shape, self.dtype), f"got {actual.dtype}{list(actual.shape)}"
        difference = actual.double() - self.exact
        if all_finite(difference):
            return largest(difference)
        wrong = actual.isfinite() != self.exact.isfinite()
        assert not wrong.any(), f"got {actual[wrong][0]} for {self.exact[wrong][0]} at {wrong.nonzero()[0].tolist()}"
        return largest(finite(difference))


@dataclass
class Satisfies:
    """`check` takes the next `count` results, and asserts."""

    check: Callable
    count: int = 1


def column_sums(exact, plain, slack=0):
    """Of values given in float64, within `slack`, and as plain PyTorch has them."""
    exact, plain = (values.reshape(values.shape[:-1].numel(), *values.shape[-1:] or [1]) for values in (exact, plain))
    sums = Near.by_error_rule(exact.sum(0), plain.sum(0), exact.abs().sum(0))
    if isinstance(slack, torch.Tensor):
        sums.bound += largest(finite(slack).reshape(exact.shape).sum(0))
    return sums
