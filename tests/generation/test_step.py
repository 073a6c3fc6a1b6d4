"""The fused decoding step and its operators, against the plain layers and float64."""

import pytest
import torch

import tilewright as tw
from tests.delta.reference import convolution, convolution_and_baseline
from tests.gguf_files import writer
from tests.gguf_files.models import VOCABULARY, small_model
from tests.hadamard.reference import every_dtype, operands
from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tilewright.generation import load
from tilewright.ops import decoding
from tilewright.ops.decoding import Source

from .files import hybrid

HYBRIDS = {
    "rotated and grouped": {"rotated": True, "grouped": True, "tiny": False},
    "packed gates, tiled heads": {"rotated": True},
    "dense and tied": {"packed": False, "tied": True},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sequences", [1, 3, 11])
@pytest.mark.parametrize("name", [*HYBRIDS, "qwen3", "llama"])
def test_the_logits_are_the_plain_paths_within_the_error_rule(tmp_path, device, dtype, sequences, name):
    ids, path = torch.randint(VOCABULARY, [sequences, 24]), tmp_path / "model.gguf"
    if name in HYBRIDS:
        model = hybrid(**HYBRIDS[name])
        dense, path = model.model, model.write(path)
    else:
        dense, keys, tensors = small_model(name, rotated=lambda _: name == "llama", attention_bias=True)
        path = writer.write(path, keys, tensors)
    exact = dense.double()(ids, use_cache=False).logits.detach()

    def decoded(step):
        decoder = load(path, device, dtype, context=32, batch=sequences)._decoder
        with decoder.running():
            columns = enumerate(ids.to(device).split(1, dim=1))
            return torch.stack([step(decoder, new, torch.full_like(new, at)) for at, new in columns], 1).cpu()

    def plain(decoder, new, positions):
        x = decoder.network(new, slice(sequences), positions, 32, positions[:, 0].int() + 1)
        return decoder.network.head(x[:, 0])

    fused = decoded(lambda decoder, *args: decoder.next_logits(*args))
    assert_error_rule(fused, exact, decoded(plain), exact.abs())


def output_gate(gate, x, weight, *rest):
    source = Source.SIGMOID_GATE if weight is None else Source.GATED_NORM
    return decoding.layer_input(source, gate, x, weight, *rest, 0, 0)[0]


@every_dtype
@pytest.mark.parametrize(
    ("rows", "head", "cols", "block"),
    [(1, 128, 6144, 1024), (700, 8, 40, None), (3, 256, 4096, 2048), (17, 64, 384, 32)],
)
def test_output_gates(device, dtype, rows, head, cols, block):
    gate, x, weight, signs = operands([rows, cols], dtype, device)
    signs, weight = block and signs, weight[:head].float()

    def rotated(values):
        return tw.hadamard(values, block, signs) if block else values

    with poisoned_allocations():
        normed = output_gate(gate, x, weight, 1e-5, block, signs)
        gated = output_gate(gate, x, None, 0.0, block, signs)
        unrotated = output_gate(gate, x, None, 0.0, None, None)
    heads = tw.rms_norm(x.view(rows, -1, head), weight, 1e-5).flatten(1)
    assert_same_bits([normed, gated], [rotated(tw.swiglu(gate, heads)), rotated(unrotated)])
    exact = gate.double().sigmoid() * x.double()
    assert_error_rule(unrotated, exact, gate.sigmoid() * x, exact.abs())


@every_dtype
def test_the_norm_of_a_sum(device, dtype):
    x, residual, weight, _ = operands([3, 1000], dtype, device)
    total = x + residual
    results = decoding.layer_input(Source.ADD_NORM, x, residual, weight, 0.1, None, None, 0, 0)
    assert_same_bits(results[:2], [tw.rms_norm(total, weight, 0.1), total])


@every_dtype
@pytest.mark.parametrize(
    ("sequences", "channels", "taps", "gates", "width"),
    [(1, 10240, 4, 96, 5120), (2, 7, 1, 1, 8), (7, 300, 3, 5, 6152)],
)
def test_the_inputs_of_the_delta_rule(device, dtype, sequences, channels, taps, gates, width):
    shapes = [(sequences, 1, 2 * channels), (sequences, taps - 1, channels), (sequences, 1, width), (gates, width)]
    x, state, hidden, gate_weight = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    x, weight, held = x[..., :channels], torch.randn(channels, taps, device=device), state.clone()
    with poisoned_allocations():
        out, projected = decoding.delta_step_inputs(x, weight, held, hidden, gate_weight)
    assert_error_rule(out, *convolution_and_baseline(x, weight, state))
    assert torch.equal(held, convolution(x, weight, state)[1])
    exact, magnitude = hidden.double() @ gate_weight.double().T, hidden.double().abs() @ gate_weight.double().abs().T
    assert_error_rule(projected, exact, exact.to(dtype), magnitude)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("dim", "pairs", "normed", "context"), [(256, 32, True, 40_000), (128, 64, True, 700), (24, 5, False, 3)]
)
def test_the_attention_of_a_step(device, dtype, dim, pairs, normed, context):
    q, k, v = torch.randn(3, 1, 10, dim, device=device).to(dtype).split([6, 2, 2], dim=2)
    cache = torch.randn(2, 3, context, 2, dim, device=device).to(dtype)
    weights = [1 + torch.rand(dim, device=device) if normed else None for _ in "qk"]
    frequencies = 1e4 ** -torch.linspace(0, 1, pairs, device=device)
    # Positions outside the cache count as its ends.
    given, positions = torch.tensor(
        [[-7, context // 2, context + 2**32], [0, context // 2, context - 1]], device=device
    )

    def turned(x, weight, wide):
        x = x if weight is None else torch.nn.functional.rms_norm(x.to(wide), [dim], weight.to(wide), 1e-6).to(x.dtype)
        angles = (positions[:, None, None, None] * frequencies).to(wide)
        pair = torch.complex(x[..., :pairs].to(wide), x[..., pairs : 2 * pairs].to(wide)) * 1.25 * (1j * angles).exp()
        return torch.cat([pair.real, pair.imag, x[..., 2 * pairs :]], -1).to(x.dtype)

    def attend(own, wide):
        keys, values = cache.to(own, copy=True)
        keys[range(3), positions], values[range(3), positions] = (
            turned(k.to(own), weights[1], wide)[:, 0],
            v[:, 0].to(own),
        )
        scores = torch.einsum(
            "bkgd,bskd->bkgs", turned(q.to(own), weights[0], wide).view(3, 2, 3, dim).to(wide), keys.to(wide)
        )
        unseen = torch.arange(context, device=device) > positions.view(3, 1, 1, 1)
        shares = (scores / dim**0.5).masked_fill(unseen, -torch.inf).softmax(3).to(own).to(wide)
        return torch.einsum("bkgs,bskd->bkgd", shares, values.to(wide)).reshape(q.shape).to(own), keys, values

    exact, baseline = attend(torch.float64, torch.float64), attend(dtype, torch.float32)
    with poisoned_allocations():
        out = decoding.attention_step(q, k, v, *weights, 1e-6, frequencies, 1.25, given, *cache)
    for actual, *references in zip([out, cache[0]], exact, baseline, strict=False):
        assert_error_rule(actual, *references, references[0].abs())
    assert torch.equal(cache[1], baseline[2])


def test_bad_arguments_are_named():
    x, heads, cache = torch.ones(2, 1, 96), torch.ones(2, 1, 2, 16), torch.ones(2, 2, 5, 2, 16)
    places = torch.zeros(2, dtype=torch.long)
    with pytest.raises(
        RuntimeError, match="weight must have a power of two from 8 to 256 values that divides 96, got 24"
    ):
        output_gate(x, x, torch.ones(24), 0.0, None, None)
    with pytest.raises(RuntimeError, match="every row must be contiguous"):
        output_gate(x[..., ::2], x[..., :48], None, 0.0, None, None)
    with pytest.raises(RuntimeError, match=r"hidden must have shape .*got \[2, 1, 96\]"):
        decoding.delta_step_inputs(x, torch.ones(96, 2), x.clone(), x, torch.ones(3, 8))
    with pytest.raises(RuntimeError, match="frequencies must have at most 8 values, got 9"):
        decoding.attention_step(heads, heads, heads, None, None, 0.0, torch.ones(9), 1.0, places, *cache)
    with pytest.raises(RuntimeError, match=r"positions must have shape .*got \[1\]"):
        decoding.attention_step(heads, heads, heads, None, None, 0.0, torch.ones(8), 1.0, places[:1], *cache)
