"""moe_experts with recipe="blockwise"."""

import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.helpers import promises
from tests.helpers.accuracy import outputs_and_gradients
from tests.helpers.promises import assert_same_bits, poisoned_allocations

from .fp8_reference import assert_matches_fp8_formula, fp8_formula
from .reference import Layer

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
fp8_layer = partial(Layer.random, recipe="blockwise")


def check(layer, **options):
    with poisoned_allocations():
        results = layer.run()
    assert_matches_fp8_formula(layer, results, **options)
    assert_same_bits(results, layer.run())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_output_and_every_gradient(device, dtype, bias):
    check(fp8_layer(device, dtype, 300, 3, 2, 272, 144, bias))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("gate", [{}, {"activation": "gelu", "limit": 1.5}, {"activation": "gpt_oss"}], ids=str)
def test_whole_blocks_of_gates(device, dtype, gate):
    """Hopper then casts in the gate's pass."""
    layer = fp8_layer(device, dtype, 300, 4, 2, 272, 256, ids=(-1, 3), **gate)
    check(layer)
    assert_same_bits(layer.operator(*layer.operands), layer.run()[:1])


def test_the_layout_of_gpt_oss(device):
    gate = {"activation": "gpt_oss", "interleaved": True}
    check(fp8_layer(device, torch.bfloat16, 300, 3, 2, 272, 128, True, **gate).transpose_weights())


@pytest.mark.parametrize("seed", range(12))
def test_seeded_sweep(device, seed):
    """With empty experts, skewed routing and slots without an expert."""
    rng = random.Random(seed)
    experts, large = rng.choice([1, 2, 7, 40]), device.type == "cuda"
    sizes = [16 * rng.randint(2, 50 if large else 12) for _ in range(2)]
    options = {"activation": rng.choice(["silu", "gelu", "gelu_tanh"])} | rng.choice([{}, {"limit": 1.5}])
    tokens, k = rng.choice([17, 127, 128, 129, 256, 2000 if large else 300]), rng.randint(1, 4)
    layer = fp8_layer(device, rng.choice(DTYPES), tokens, experts, k, *sizes, seed % 2, (-1, experts + 1), **options)
    layer.index[layer.index % 3 == 1] = experts // 2
    check(layer)


@pytest.mark.parametrize(("tokens", "experts", "k"), [(0, 3, 2), (5, 3, 0), (1, 64, 8)])
def test_hardly_any_work(device, tokens, experts, k):
    check(
        fp8_layer(device, torch.bfloat16, tokens, experts, k, 256, 128), tolerance=0.025 if tokens == 1 else 0.01
    )  # one step weighs more


def test_the_reference_is_near_the_plain_formula_and_the_check_tells_them_apart():
    layer = fp8_layer("cpu", torch.bfloat16, 200, 3, 2, 128, 64, True)
    plain = layer.formula(torch.Tensor.double)
    for rounded, exact in zip(fp8_formula(layer), plain, strict=True):
        assert (rounded - exact).norm() < 0.08 * exact.norm()
    for index in range(6):
        results = fp8_formula(layer)
        results[index] = plain[index]
        with pytest.raises(AssertionError):
            assert_matches_fp8_formula(layer, results)


def test_each_token_and_each_feature_has_its_own_scale(device):
    """They differ by more than FP8's range."""
    layer = fp8_layer(device, torch.bfloat16, 200, 2, 2, 256, 128)
    plain, grad = layer.run(), layer.grad
    factors = 2.0 ** torch.randint(-20, 20, (256,), device=device).bfloat16()
    layer.grad = grad * factors[:200, None]
    assert_same_bits([layer.run()[1]], [plain[1] * factors[:200, None]])
    layer.grad = grad * factors
    assert_same_bits([layer.run()[4]], [plain[4] * factors[:, None]])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_value_stays_in_its_token(device, value):
    layer = fp8_layer(device, torch.bfloat16, 200, 4, 1, 256, 128)
    clean, others = layer.run(), torch.arange(200) != 7
    layer.operands[0][7, 3] = value
    results = layer.run()
    assert results[0][7].isnan().all()
    assert_same_bits([each[others] for each in results[:3]], [each[others] for each in clean[:3]])
    other_experts = torch.arange(4) != int(layer.index[7])
    assert_same_bits([each[other_experts] for each in results[3:]], [each[other_experts] for each in clean[3:]])


def test_any_layout(device):
    layer = fp8_layer(device, torch.bfloat16, 70, 3, 2, 144, 48, True)
    expected = layer.run()
    layer.operands = [tensor.mT.contiguous().mT for tensor in layer.operands]
    layer.grad = torch.cat([layer.grad[:, :1], layer.grad], 1)[:, 1:]
    assert_same_bits(layer.run(), expected)


@pytest.mark.parametrize("wanted", range(6))
@pytest.mark.parametrize("inner", [48, 128])
def test_one_gradient_alone(device, wanted, inner):
    layer = fp8_layer(device, torch.bfloat16, 70, 3, 2, 144, inner, True)
    expected = layer.run()[1 + wanted]
    leaf = layer.operands[wanted].requires_grad_()
    assert_same_bits(torch.autograd.grad(layer.operator(*layer.operands), leaf, layer.grad), [expected])


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, fullgraph=True, backend="aot_eager"),
        lambda function: partial(checkpoint, function, use_reentrant=False),
    ],
    ids=["compile", "checkpoint"],
)
def test_wrapped(device, wrap):
    layer = fp8_layer(device, torch.bfloat16, 70, 3, 2, 144, 48, True)
    assert_same_bits(outputs_and_gradients(wrap(layer.operator), layer.operands, [layer.grad]), layer.run())


def test_every_way_to_call(device, operator):
    layer = fp8_layer(device, torch.bfloat16, 20, 3, 2, 32, 16)
    hidden, *rest = layer.operands
    assert_same_bits([operator("moe_experts")(hidden, layer.index, *rest, recipe="blockwise")], layer.run()[:1])


def test_a_graph_replays_other_routing(gpu):
    layer = fp8_layer(gpu, torch.bfloat16, 300, 8, 2, 256, 128)
    promises.assert_never_waits(layer.run)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer.run()
    layer.index.random_(0, 3)
    graph.replay()
    assert_same_bits(results, layer.run())


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize(
    "sizes",
    [(2048, 16, 8, 1024, 512), (4096, 8, 2, 3584, 1024), (2048, 32, 8, 2048, 768), (4096, 4, 1, 1024, 2048)],
    ids=str,
)
def test_it_takes_less_memory_than_bfloat16(gpu, sizes, depth):
    def peak(**options):
        layer = Layer.random(gpu, torch.bfloat16, *sizes, **options)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layers = [layer.operator(*(tensor.requires_grad_() for tensor in layer.operands))[0] for _ in range(depth)]
        torch.autograd.backward(layers, depth * [layer.grad])
        return torch.cuda.max_memory_allocated() - before

    assert peak(recipe="blockwise") < peak()


def test_the_layer():
    experts = tw.nn.Experts(3, 32, 16, recipe="blockwise")
    hidden, index, weights = torch.randn(9, 32), torch.randint(3, (9, 2)), torch.rand(9, 2)
    expected = tw.moe_experts(hidden, index, weights, *experts.parameters(), recipe="blockwise")
    assert_same_bits([experts(hidden, index, weights)], [expected])
    assert "recipe='blockwise'" in repr(experts)
    with pytest.raises(ValueError, match="recipe must be 'blockwise' or None, got 'rowwise'"):
        tw.nn.Experts(3, 32, 16, recipe="rowwise")
    with pytest.raises(ValueError, match="multiples of 16, got 32 and 8"):
        tw.nn.Experts(3, 32, 8, recipe="blockwise")


@pytest.mark.parametrize(
    ("dtype", "width", "recipe", "message"),
    [
        (torch.bfloat16, 32, "delayed", "recipe must be 'blockwise' or None, got 'delayed'"),
        (torch.bfloat16, 24, "blockwise", "multiples of 16, got H = 24 and I = 16"),
        (torch.float64, 32, "blockwise", "hidden must be .*, got float64"),
    ],
)
def test_errors(device, dtype, width, recipe, message):
    with pytest.raises(RuntimeError, match=message):
        Layer.random(device, dtype, 5, 2, 1, width, 16, recipe=recipe).run()


def test_explain():
    layer = fp8_layer("meta", torch.bfloat16, 4096, 8, 2, 1024, 512)
    hidden, *rest = layer.operands
    choices = tw.explain(tw.moe_experts, hidden, layer.index, *rest, recipe="blockwise", gpu=tw.H100)
    assert [choice.math for step, choice in choices.items() if step != "sort"] == 6 * ["fp8"]
