"""moe_experts and its gradients against the formula in float64."""

import random

import pytest
import torch

from tests.helpers.promises import assert_independent_of_threads, assert_same_bits, layouts, poisoned_allocations
from tests.moe.reference import ACTIVATIONS, Layer

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "gpt_oss"])
def test_each_activation(device, dtype, activation):
    Layer.random(device, dtype, 300, 5, 2, 136, 72, bias=True, activation=activation).check()


@every_dtype
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("activation", "width", "inner"), [("gpt_oss", 136, 200), ("silu", 264, 72), ("gelu", 21, 19)])
def test_interleaved_gates(device, dtype, transposed, activation, width, inner):
    layer = Layer.random(device, dtype, 300, 3, 2, width, inner, bias=True, activation=activation, interleaved=True)
    (layer.transpose_weights() if transposed else layer).check()


@pytest.mark.parametrize("options", [{}, {"recipe": "blockwise"}], ids=str)
def test_a_gradient_has_the_layout_of_its_weights(device, options):
    layer = Layer.random(device, torch.bfloat16, 70, 3, 2, 144, 48, **options).transpose_weights()
    assert [each.stride() for each in layer.run()[3:]] == [each.stride() for each in layer.operands[2:]]


def test_a_retained_graph_runs_again(device):
    layer = Layer.random(device, torch.bfloat16, 70, 3, 2, 64, 32)
    (out,) = layer.operator(*(operand.requires_grad_() for operand in layer.operands))
    assert_same_bits(
        *(torch.autograd.grad(out, layer.operands, layer.grad, retain_graph=again) for again in (True, False))
    )


def test_the_first_result_is_freed_before_the_larger_gradient_is_made(gpu):
    layer = Layer.random(gpu, torch.bfloat16, 2048, 8, 2, 1024, 3584)
    torch.cuda.reset_peak_memory_stats()
    results = layer.run()
    first_bytes = layer.index.numel() * 2 * 3584 * 2
    assert results and torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.4 * first_bytes


@every_dtype
@pytest.mark.parametrize("activation", ["silu", "gpt_oss"])
def test_limit(device, dtype, activation):
    """The first product is exact and often on the limit, so no rounding moves a value across it."""
    layer = Layer.random(device, dtype, 100, 3, 2, 16, 24, limit=0.75, activation=activation)
    layer.operands[0].random_(-1, 2)
    layer.operands[2].random_(-2, 3).div_(4)
    layer.check()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "width", "inner"),
    [(1500, 40, 3, 1544, 712), (700, 3, 2, 520, 4616), (3, 40, 4, 1024, 1280), (20_000, 4, 1, 256, 64)],
    ids=["all gathered", "from copies", "decoding", "long groups"],
)
@pytest.mark.parametrize("gate", [{}, {"activation": "gpt_oss", "interleaved": True}], ids=["plain", "gpt-oss"])
def test_large_layers(gpu, dtype, tokens, experts, k, width, inner, gate):
    layer = Layer.random(gpu, dtype, tokens, experts, k, width, inner, bias=True, ids=(-1, experts - 1), **gate)
    (layer.transpose_weights() if gate else layer).check()


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    scale = 8 if device.type == "cuda" else 1
    width, inner = (rng.choice([8, 8, 7]) * rng.randint(4, 16 * scale) for _ in range(2))
    experts = rng.choice([1, 2, 7, 33])
    layer = Layer.random(
        device,
        rng.choice(DTYPES[:1] * 3 + DTYPES),
        *(rng.randint(20, 90 * scale), experts, rng.randint(1, 5), width, inner),
        bias=rng.random() < 0.5,
        ids=rng.choice([None, (-1, experts + 1), (experts - 1, experts)]),
        activation=rng.choice(list(ACTIVATIONS)),
    )
    layer.index = layer.index.to(rng.choice([torch.int32, torch.int64]))
    layer.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("empty", ["tokens", "k", "width", "inner"])
def test_empty_sizes(device, dtype, empty):
    sizes = {"tokens": 5, "experts": 3, "k": 2, "width": 16, "inner": 8, empty: 0}
    Layer.random(device, dtype, **sizes, bias=True).check()


def test_no_experts(device):
    with poisoned_allocations():
        results = Layer.random(device, torch.bfloat16, 5, 0, 2, 16, 8, bias=True, ids=(-1, 1)).run()
    assert results[0].shape == (5, 16)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("no_expert", [-1, 4])
def test_the_ids_of_no_expert_add_nothing_whatever_their_weight(device, dtype, no_expert):
    layer = Layer.random(device, dtype, 70, 4, 3, 64, 32, bias=True)
    bad = torch.rand(layer.index.shape, device=device) < 0.4
    bad[0] = True
    layer.index[bad] = no_expert
    layer.check()
    expected = layer.run()
    layer.operands[0][0], layer.operands[1][bad] = torch.nan, torch.nan
    assert_same_bits(layer.run(), expected)
    assert not expected[0][0].any()
    assert not expected[2][bad].any()


def test_an_unused_expert_is_not_read_and_gets_zeros(device):
    layer = Layer.random(device, torch.bfloat16, 70, 4, 2, 256, 136, bias=True)
    layer.index[layer.index == 2] = 3
    expected = layer.run()
    for parameter in layer.operands[2:]:
        parameter[2] = torch.nan
    assert_same_bits(layer.run(), expected)
    assert not any(gradient[2].any() for gradient in expected[3:])


def test_a_nan_stays_with_its_token(device):
    layer = Layer.random(device, torch.bfloat16, 70, 4, 2, 72, 40, limit=1.0)
    layer.operands[0][9, 3] = torch.nan
    assert layer.run()[0].isnan().any(1).nonzero().tolist() == [[9]]


@every_dtype
def test_weights_of_another_dtype(device, dtype):
    layer = Layer.random(device, torch.bfloat16, 70, 4, 2, 64, 32, bias=True)
    layer.operands[1] = layer.operands[1].to(dtype)
    layer.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("position", range(7))
def test_any_layout(device, dtype, position):
    layer = Layer.random(device, dtype, 40, 3, 2, 32, 16, bias=True)
    layer.index = layer.index.T.contiguous().T
    tensors = [*layer.operands, layer.grad]
    for view in [*layouts(tensors[position]).values(), tensors[position][:1].expand_as(tensors[position])]:
        tensors[position] = view
        *layer.operands, layer.grad = tensors
        layer.check()


def test_a_token_does_not_depend_on_its_batch(gpu):
    layer = Layer.random(gpu, torch.bfloat16, 900, 6, 2, 512, 384)
    hidden, weights, *parameters = layer.operands
    (whole,) = layer.operator(*layer.operands)
    layer.index = layer.index[5:8]
    assert_same_bits(layer.operator(hidden[5:8], weights[5:8], *parameters), [whole[5:8]])


def test_the_passes_do_not_depend_on_the_threads():
    assert_independent_of_threads(Layer.random("cpu", torch.float32, 9000, 300, 2, 8, 8).run)


def test_past_2_to_the_31_elements(gpu):
    tokens, k, width = 2**17 + 8, 8, 2048
    layer = Layer.random(gpu, torch.bfloat16, tokens, 4, k, width, 64)
    layer.index[-8:] = 3
    results = [result[-8:] for result in layer.run()[:3]]
    layer.index, layer.grad = layer.index[-8:], layer.grad[-8:]
    layer.operands[:2] = [operand[-8:] for operand in layer.operands[:2]]
    assert_same_bits(results, layer.run()[:3])
