"""Inputs and plain-PyTorch references for the grouped products."""

import itertools
from dataclasses import dataclass

import pytest
import torch

from tests.helpers.accuracy import assert_matches_formula, outputs_and_gradients
from tests.helpers.promises import poisoned_allocations
from tilewright import segment_matmul

PRECISIONS = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


def segment_formula(inputs, ptr, other, bias=None):
    bounds = [0, *ptr.tolist(), len(inputs)]
    before, *segments, after = inputs.split([end - begin for begin, end in itertools.pairwise(bounds)])
    biases = other.new_zeros(len(other), other.shape[2]) if bias is None else bias
    products = [torch.addmm(b, x, w) for x, w, b in zip(segments, other, biases, strict=True)]
    width = other.shape[2]
    return torch.cat([inputs.new_zeros(len(before), width), *products, inputs.new_zeros(len(after), width)])


@dataclass
class Segments:
    inputs: torch.Tensor
    ptr: torch.Tensor
    other: torch.Tensor
    bias: torch.Tensor | None
    grad: torch.Tensor
    tf32: bool

    @classmethod
    def random(cls, device, precision, sizes, k, n, bias=True, before=0, after=0):
        def randn(*shape):
            return torch.randn(shape, device=device, dtype=PRECISIONS[precision])

        ptr = torch.tensor(list(itertools.accumulate(sizes, initial=before)), device=device)
        rows, groups = before + sum(sizes) + after, len(sizes)
        added = randn(groups, n) if bias else None
        return cls(randn(rows, k), ptr, randn(groups, k, n), added, randn(rows, n), precision == "tf32")

    @property
    def operands(self):
        return [self.inputs, self.other] + ([] if self.bias is None else [self.bias])

    def operator(self, inputs, other, bias=None):
        return [segment_matmul(inputs, self.ptr, other, bias, self.tf32)]

    def run(self):
        """The output, then the gradients of inputs, other and bias."""
        return outputs_and_gradients(self.operator, self.operands, [self.grad])

    def formula(self, inputs, other, bias=None):
        return [segment_formula(inputs, self.ptr, other, bias)]

    def check(self):
        with poisoned_allocations():
            assert_matches_formula(self.operator, self.formula, self.operands, [self.grad], self.tf32)
