"""No kernel that may start early reads an argument before the kernel in front has written it."""

from functools import cache

import pytest
import torch

import tilewright as tw
from tests.hadamard.reference import every_operator, operands
from tests.helpers.promises import assert_same_bits
from tests.ternary.reference import random_packed
from tilewright.ops import decoding

LATE_WRITER = """
extern "C" __global__ void write_late(int* target, const int* source, int words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 60000;) {}
  for (int word = threadIdx.x; word < words; word += blockDim.x) target[word] = source[word];
}
"""


@cache
def late_writer():
    return torch.cuda._compile_kernel(LATE_WRITER, "write_late")


@pytest.fixture(autouse=True)
def needs_nvidia():
    if torch.version.hip:
        pytest.skip("AMD GPUs have no dependent launch")


def assert_waits(function, args, replays=20):
    """Spoils each argument in turn. A kernel then lets `function` start, stalls, and only then puts it right."""
    expected = function(*args)
    for tensor in args:
        words = tensor.view(-1).view(torch.int32)
        right, wrong = words.clone(), torch.zeros((), device=tensor.device, dtype=torch.long)
        write_late, graph = late_writer(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            words.fill_(-1)  # NaN, as any float
            write_late((1, 1, 1), (1024, 1, 1), [words, right, len(words)])
            wrong += (function(*args) != expected).sum()
        for _ in range(replays):
            graph.replay()
        assert wrong == 0


def test_the_sum_of_ones_on_a_thousand_replays(gpu):
    x, packed = torch.ones(5120, device=gpu, dtype=torch.bfloat16), tw.pq2_quantize(torch.ones(1000, 5120, device=gpu))
    assert (tw.pq2_linear(x, packed) == 5120).all()
    assert_waits(tw.pq2_linear, [x, packed], replays=1000)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "cols"), [(1, 1024), (8, 1024), (1, 512), (1, 128), (16, 1024), (40, 512), (200, 128)]
)
def test_linear(gpu, dtype, tokens, cols):
    x, bias = (torch.randn(shape, device=gpu).to(dtype) for shape in ([tokens, cols], [64]))
    assert_waits(tw.pq2_linear, [x, random_packed(64, cols, gpu), bias])


@pytest.mark.parametrize("tokens", [1, 3, 16])
def test_the_operators_of_a_decoding_step(gpu, tokens):
    """Only frozen weights may be read early."""
    packed = random_packed(64, 1024, gpu)
    x, y, bias, gate_weight = (
        torch.randn(shape, device=gpu).bfloat16() for shape in [(tokens, 1, 1024), (tokens, 1, 1024), (64,), (6, 1024)]
    )
    norm, taps, frequencies = (torch.rand(shape, device=gpu) for shape in [(128,), (1024, 4), (16,)])
    history, cache = x.new_ones(tokens, 3, 1024), x.new_ones(2, tokens, 9, 2, 128)

    def step_inputs(x, taps, hidden, gate_weight):
        return torch.cat(decoding.delta_step_inputs(x, taps, history.clone(), hidden, gate_weight), 2)

    def attend(x, norm, frequencies, positions):
        heads = x.view(tokens, 1, 8, 128).split([4, 2, 2], dim=2)
        return decoding.attention_step(*heads, norm, norm, 1e-6, frequencies, 1.0, positions, *cache)

    def gated_linear(gate, x, norm, bias):
        x, _, digits = decoding.layer_input(decoding.Source.GATED_NORM, gate, x, norm, 1e-6, 1024, None, 128, 2)
        return decoding.frozen_linear(x, packed, bias, 128, 2, digits, packed)

    assert_waits(lambda x, bias: decoding.frozen_linear(x, packed, bias, 128, 2, None, packed), [x, bias])
    assert_waits(gated_linear, [x, y, norm, bias])
    assert_waits(step_inputs, [x, taps, y, gate_weight])
    assert_waits(attend, [x, norm, frequencies, torch.full([tokens], 5, device=gpu)])
    assert (cache[:, :, :5] == 1).all()


@pytest.mark.parametrize(("queries", "heads"), [(1, 2), (200, 2), (200, 100)], ids=["decoding", "one wave", "several"])
def test_attention(gpu, queries, heads):
    args = [torch.randn(1, rows, heads, 64, device=gpu).bfloat16() for rows in (queries, 200, 200)]
    ends = torch.tensor([150], dtype=torch.int32, device=gpu)
    assert_waits(tw.attention, args)
    assert_waits(lambda q, k, v, ends: tw.attention(q, k, v, key_end=ends), [*args, ends])


def test_packing(gpu):
    packed = random_packed(64, 256, gpu)
    assert_waits(tw.pq2_quantize, [torch.randn(64, 256, device=gpu)])
    assert_waits(tw.pq2_dequantize, [packed])
    assert_waits(tw.pq2_embedding, [torch.arange(10, device=gpu), packed])


@pytest.mark.parametrize(("rows", "step"), [(1, 1), (200, 1), (1, 2)], ids=["short", "long", "any layout"])
def test_norms_and_transforms(gpu, rows, step):
    x, other, weight, signs = operands([rows, 5120 * step], torch.bfloat16, gpu)
    for function, given in [
        (lambda x, signs: tw.hadamard(x, signs=signs), [x, signs]),
        (lambda x, weight, signs: tw.rms_norm_hadamard(x, weight, signs=signs), [x, weight, signs]),
        (lambda *args: tw.add_rms_norm_hadamard(*args)[0], [x, other, weight]),
        (lambda x, up, signs: tw.swiglu_hadamard(x, up, signs=signs), [x, other, signs]),
    ]:
        assert_waits(lambda *args, function=function: function(*(arg[..., ::step] for arg in args)), given)


def test_gradients(gpu):
    args = operands([20, 256], torch.float32, gpu)[:3]
    assert_waits(lambda *args: torch.vstack(torch.ops.tilewright._rms_norm_backward(*args, 0.1, True)), args)
    assert_waits(lambda grad, x: torch.vstack(torch.ops.tilewright._swiglu_backward(grad, x, x)), args[:2])


@pytest.mark.parametrize("tokens", [1, 8, 50])
def test_a_chain_gives_the_same_bits_with_it_and_without(gpu, tokens, monkeypatch):
    x, other, weight, signs = operands([tokens, 2048], torch.bfloat16, gpu)
    dense = torch.randn(2048, 2048, device=gpu)

    def chain():
        hidden = x
        for layer in range(10):
            rotated, _ = tw.add_rms_norm_hadamard(hidden, other, weight, signs=signs)
            hidden = tw.pq2_linear(rotated, tw.pq2_quantize(dense.roll(layer, 0)))
        return every_operator(tw, hidden, other, weight, signs, 1024)

    def replayed():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain()
        graph.replay()
        return results

    eager, early = chain(), replayed()
    monkeypatch.setenv("TILEWRIGHT_PDL", "0")
    assert_same_bits([*eager, *early], replayed() * 2)
