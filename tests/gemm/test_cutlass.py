"""CUTLASS's grouped GEMMs on all that they can take. On Hopper this also runs the set-up that sm_100's shares."""

import pytest
import torch

from tests.gemm import test_grouped, test_segment_values
from tests.gemm.cases import Segments
from tests.helpers import promises
from tilewright import explain, grouped_matmul, segment_matmul
from tilewright._explain import overridden

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="CUTLASS is for NVIDIA's GPUs")
every_precision = pytest.mark.parametrize("precision", ["bf16", "fp16", "tf32", "fp64"])


@pytest.fixture(autouse=True)
def always_cutlass():
    with overridden(cutlass=1), torch.autograd.set_multithreading_enabled(False):  # an override is one thread's
        yield


@every_precision
@pytest.mark.parametrize(("k", "n"), [(8, 8), (72, 136), (520, 264), (40, 2056)])
@pytest.mark.parametrize("transposed", [False, True])
def test_segments(gpu, precision, k, n, transposed):
    sizes = [0, 1, 63, 0, 0, 129, 3000, 7, *[2] * 40, 0]
    case = Segments.random(gpu, precision, sizes, k, n, bias=not transposed, before=3, after=5)
    if transposed:
        case.other = case.other.mT.contiguous().mT
    passes = explain(segment_matmul, case.inputs, case.ptr, case.other, case.bias, case.tf32)
    assert all(passes[step].name.startswith("cutlass") for step in ("forward", "input gradient", "weight gradient"))
    case.inputs[:3] = case.grad[-5:] = 1000  # outside every group
    case.check()


@every_precision
def test_lists_in_every_layout(gpu, precision):
    shapes = [
        (136, 72, 264),
        (8, 8, 8),
        (0, 8, 8),
        (264, 520, 2056),
        (5, 3, 7),
        (16, 0, 8),
        (72, 136, 40),
        (300, 64, 8),
    ]
    inputs, others, biases, grads = test_grouped.random_operands(gpu, precision, shapes)
    inputs[0], others[3] = inputs[0].T.contiguous().T, others[3].T.contiguous().T
    assert explain(grouped_matmul, inputs, others, biases, precision == "tf32")["forward"].name.startswith("cutlass")
    test_grouped.check(inputs, others, biases, grads, precision == "tf32")


@every_precision
def test_only_empty_groups(gpu, precision):
    Segments.random(gpu, precision, [0, 0], 136, 264, after=9).check()


@every_precision
@pytest.mark.parametrize("ptr", [[0, 400, 200, 600], [-1, 2, 4, 600], [0, 2**40, 2**41, 2**42]])
def test_a_bad_ptr_gives_nan(gpu, precision, ptr, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    case = Segments.random(gpu, precision, [200, 200, 200], 264, 136)
    case.ptr = torch.tensor(ptr, device=gpu)
    assert all(tensor.isnan().all() for tensor in case.run())


@every_precision
def test_the_table_follows_ptr_in_a_graph(gpu, precision, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    case = Segments.random(gpu, precision, [5000, 0, 17, 2300], 264, 136)

    def regroup():
        case.ptr[1:3] //= 2

    promises.assert_reproducible(case.run, gpu)
    promises.assert_replays_in_graph(case.run, regroup)
    promises.assert_never_waits(case.run)


def test_more_than_2_to_the_31_elements(gpu):
    test_segment_values.test_more_than_2_to_the_31_elements(gpu, "bf16", 512)
