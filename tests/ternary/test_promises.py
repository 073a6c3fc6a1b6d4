"""What every operator promises, for all those of the two decode families."""

import pytest
import torch
from torch import Tensor

import tilewright as tw
from benchmarks.harness import peak_extra_bytes
from tests.hadamard.reference import operands
from tests.helpers import promises
from tests.ternary.reference import random_packed


class EveryOperator(torch.nn.Module):
    def forward(self, x: Tensor, other: Tensor, weight: Tensor, signs: Tensor, ids: Tensor) -> list[Tensor]:
        packed = tw.pq2_quantize(other)
        results = [packed, tw.pq2_dequantize(packed, x.dtype), tw.pq2_embedding(ids, packed)]
        results += [tw.pq2_linear(x, packed, other[:, 0]), tw.pq2_linear(x[0], tw.pq2_quantize(other, 64), group=64)]
        results += [tw.hadamard(x, 128, signs, inverse=True), tw.rms_norm(x, weight), tw.swiglu(x, other)]
        results += [tw.rms_norm_hadamard(x, weight, block=256), tw.swiglu_hadamard(x, other, 512, signs)]
        results += list(tw.add_rms_norm_hadamard(x, other, weight, 1e-5, 32, signs))
        return results


def arguments(device, rows=6, cols=1024):
    return *operands([rows, cols], torch.bfloat16, device), torch.randint(rows, [rows + 1], device=device)


def runner(*args):
    return lambda: EveryOperator()(*args)


@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, kind, tmp_path):
    promises.assert_survives_saving(kind, EveryOperator(), arguments(device), tmp_path)


def test_compiles_once_for_any_shape(device):
    torch.compiler.reset()
    compiled = torch.compile(EveryOperator(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(6, 1024), (41, 1536)]:
            args = arguments(device, *shape)
            promises.assert_same_bits(compiled(*args), EveryOperator()(*args))


def test_opcheck(device):
    *leaves, signs = operands([2, 3, 256], torch.float32, device)
    x, other, weight = (leaf.clone().requires_grad_() for leaf in leaves)
    packed = random_packed(256, 256, device)
    for name, args in [
        ("hadamard", (x, 64, signs, True)),
        ("rms_norm", (x, weight.detach().half().requires_grad_())),
        ("rms_norm_hadamard", (x, weight, 1e-5, 256)),
        ("add_rms_norm_hadamard", (x, other, weight, 1e-5, 32, signs)),
        ("swiglu", (x, other)),
        ("swiglu_hadamard", (x, other, 128)),
        ("pq2_quantize", (leaves[0][0], 64)),
        ("pq2_dequantize", (packed, torch.float16)),
        ("pq2_embedding", (torch.tensor([[3, 1]], device=device), packed)),
        ("pq2_linear", (x, packed, weight)),
        ("_pq2_linear_backward", (x, packed, 128)),
    ]:
        torch.library.opcheck(getattr(torch.ops.tilewright, name), args)


@pytest.mark.parametrize("rows", [6, 301])
def test_the_same_bits_on_every_run_and_inputs_left_alone(device, rows):
    args = arguments(device, rows)
    before = [tensor.clone() for tensor in args]
    promises.assert_reproducible(runner(*args), device)
    promises.assert_same_bits(args, before)


def test_the_cpu_mat_vec_and_transforms_do_not_depend_on_the_threads():
    promises.assert_independent_of_threads(runner(*arguments("cpu", 15, 16384)))


@pytest.mark.parametrize("rows", [6, 301])
def test_streams_and_graphs(gpu, rows):
    x, other, *rest = arguments(gpu, rows)
    promises.assert_follows_current_stream(runner(x, other, *rest), other.normal_)
    promises.assert_replays_in_graph(runner(x, other, *rest), other.normal_)
    promises.assert_never_waits(runner(x, other, *rest))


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
