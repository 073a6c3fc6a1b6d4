"""Launches and memory of the two decode families."""

import pytest
import torch

import tilewright as tw
from benchmarks.harness import peak_extra_bytes
from tests.hadamard.reference import operands
from tests.helpers import promises
from tests.ternary.reference import random_packed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_launches_and_memory(gpu, dtype):
    x, other, weight, signs = operands([2048, 5120], dtype, gpu)
    packed = random_packed(17408, 5120, gpu)
    for run in [
        lambda: tw.pq2_linear(x[:1], packed),
        lambda: tw.pq2_linear(x[:16:2], packed[1:]),
        lambda: tw.add_rms_norm_hadamard(x, other, weight, signs=signs),
        lambda: tw.swiglu_hadamard(*x.chunk(2, dim=-1), block=512),
    ]:
        assert (promises.count_launches(run), peak_extra_bytes(run)) == (1, 0)
    grad = tw.pq2_linear(x, packed)
    assert peak_extra_bytes(lambda: tw.pq2_linear(x, packed)) <= 64e6
    assert peak_extra_bytes(lambda: torch.ops.tilewright._pq2_linear_backward(grad, packed, 128)) <= 64e6
