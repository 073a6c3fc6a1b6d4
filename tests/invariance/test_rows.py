"""Operators on rows: any choice of a batch's tokens, in any order and layout, keeps their bits."""

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_same_bits
from tests.moe.reference import Layer


class Draw:
    def __init__(self, rng, device):
        self.rng, self.device, self.dtype = rng, device, rng.choice([torch.bfloat16, torch.float16])
        self.tokens = 2500 if device.type == "cuda" else 200

    def size(self, step=8):
        """Often one that no tile divides."""
        most = self.rng.choice([128, 700, 2600] if self.device.type == "cuda" else [300])
        return step * self.rng.randint(1, max(most // step, 1)) + (self.rng.choice([0, 0, 0, 3]) if step == 8 else 0)

    def randn(self, *shape):
        return (
            torch.randn(shape, device=self.device)
            * (shape[-1] ** -0.5 if len(shape) > 1 and shape[0] != self.tokens else 1)
        ).to(self.dtype)

    def maybe(self, tensor):
        return self.rng.choice([tensor, None])


# Each returns a function of some tensors with a row for each token, and those.


def linear(draw):
    k, n = draw.size(), draw.size()
    weight, bias = draw.randn(n, k), draw.maybe(draw.randn(n))
    return lambda x: tw.linear(x, weight, bias), [draw.randn(draw.tokens, k)]


def narrow_linear(draw):
    """Many rows keep such weights in shared memory, and few do not."""
    k, n = draw.rng.choice([(1024, 64), (256, 128), (520, 40)])
    weight, bias = draw.rng.choice([draw.randn(n, k), draw.randn(k, n).T]), draw.maybe(draw.randn(n))
    return lambda x: tw.linear(x, weight, bias), [draw.randn(draw.tokens, k)]


def by_groups(groups, multiply):
    def function(x, group):
        order = group.argsort(stable=True)
        ptr = torch.searchsorted(group[order], torch.arange(groups + 1, device=x.device))
        return multiply(x[order], ptr)[order.argsort()]

    return function


def segment_matmul(draw):
    groups, k, n = draw.rng.choice([1, 3, 40]), draw.size(), draw.size()
    other, bias = (
        draw.rng.choice([draw.randn(groups, k, n), draw.randn(groups, n, k).mT]),
        draw.maybe(draw.randn(groups, n)),
    )
    function = by_groups(groups, lambda x, ptr: tw.segment_matmul(x, ptr, other, bias))
    return function, [draw.randn(draw.tokens, k), torch.randint(groups, [draw.tokens], device=draw.device)]


def segment_matmul_fp8(draw):
    k, n = draw.size(16), draw.size()
    codes, scales = tw.fp8_quantize_blockwise(draw.randn(5, n, k), block=(128, 128))
    function = by_groups(
        5, lambda x, ptr: tw.segment_matmul_fp8(*tw.fp8_quantize_blockwise(x), ptr, codes.mT, scales.mT)
    )
    return function, [draw.randn(draw.tokens, k), torch.randint(5, [draw.tokens], device=draw.device)]


def moe_experts(draw):
    options = draw.rng.choice(
        [{}, {}, {"recipe": "blockwise"}, {"activation": "gpt_oss", "interleaved": True, "limit": 2.0}]
    )
    sizes = [draw.size(16 if "recipe" in options else 8) for _ in range(2)]
    experts, bias = draw.rng.choice([4, 24]), draw.rng.random() < 0.5
    layer = Layer.random(draw.device, draw.dtype, draw.tokens, experts, 3, *sizes, bias, (-1, experts))
    hidden, weights, *parameters = (layer.transpose_weights() if "limit" in options else layer).operands
    return lambda *routed: tw.moe_experts(*routed, *parameters, **options), [hidden, layer.index, weights]


def moe_dispatch_and_combine(draw):
    def function(x, index, weights):
        rows, _, positions = tw.moe_dispatch(x, index, 9)
        return tw.moe_combine(rows, positions, weights)

    index = torch.randint(9, (draw.tokens, 5), device=draw.device)
    return function, [draw.randn(draw.tokens, draw.size()), index, draw.randn(draw.tokens, 5)]


def pq2_linear(draw):
    group, k, n = draw.rng.choice([128, 128, 64]), draw.size(128) + draw.rng.choice([0, 2048]), draw.size()
    packed, bias = tw.pq2_quantize(draw.randn(n, k), group), draw.maybe(draw.randn(n))
    return lambda x: tw.pq2_linear(x, packed, bias, group), [draw.randn(draw.tokens, k)]


def norms_and_gates(draw):
    width = draw.size()
    weight = draw.randn(width)
    return lambda x, up: torch.cat([tw.rms_norm(x, weight), tw.swiglu(x, up)], 1), list(
        draw.randn(draw.tokens, 2, width).unbind(1)
    )


def rotations(draw):
    width = draw.size(128)
    weight = draw.randn(width)

    def function(x, other):
        fused = tw.rms_norm_hadamard(x, weight, block=128), *tw.add_rms_norm_hadamard(x, other, weight, block=128)
        return torch.cat([tw.hadamard(x, 128), tw.swiglu_hadamard(x, other, 128), *fused], 1)

    return function, list(draw.randn(draw.tokens, 2, width).unbind(1))


def float8_linear(draw):
    recipe, k = draw.rng.choice(["rowwise", "blockwise", "mxfp8"]), draw.size()
    return tw.nn.Float8Linear(k, draw.size(), True, draw.device, draw.dtype, recipe=recipe), [
        draw.randn(draw.tokens, k)
    ]


OPERATORS = [
    linear,
    narrow_linear,
    segment_matmul,
    segment_matmul_fp8,
    moe_experts,
    moe_dispatch_and_combine,
    pq2_linear,
    norms_and_gates,
    rotations,
    float8_linear,
]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", OPERATORS, ids=lambda make: make.__name__)
def test_a_token_keeps_its_bits(device, rng, make, seed):
    if device.type == "cpu" and seed >= 4:
        pytest.skip("the CPU has one kernel")
    draw = Draw(rng, device)
    function, per_token = make(draw)
    whole = function(*per_token).detach()
    assert whole.isfinite().all() and whole.any()
    for count in (1, 2, 7, 16, 17, 64, 130, draw.tokens // 2, 3 * draw.tokens):
        chosen = torch.randint(draw.tokens, [count], device=device)
        x, *others = (tensor[chosen] for tensor in per_token)
        if rng.random() < 0.3:  # in a padded buffer, at an odd address
            x = torch.nn.functional.pad(x, (1, 2), value=torch.nan)[:, 1:-2]
        assert_same_bits([function(x.requires_grad_(rng.random() < 0.5), *others).detach()], [whole[chosen]])


def test_a_convolution_in_pieces(device):
    x, weight = torch.randn(3, 50, 72, device=device, dtype=torch.bfloat16), torch.randn(72, 4, device=device)
    state = x.new_zeros(2, 3, 72)
    pieces = [tw.causal_conv_silu(piece, weight, state) for piece in x[1:].split([1, 20, 1, 28], 1)]
    assert_same_bits([torch.cat(pieces, 1)], [tw.causal_conv_silu(x, weight)[1:]])
