"""gated_delta_rule in both of its forms."""

import pytest
import torch
from torch.nn.functional import softplus

import tilewright as tw
from tests.hadamard.reference import every_dtype
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tilewright.ops.delta import gated_delta_layer

from .reference import alike_keys, assert_is_delta_rule, operands

both_forms = pytest.mark.parametrize("tokens", [3, 150])
either_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def check(*args):
    with poisoned_allocations():
        results = tw.gated_delta_rule(*args)
    assert_is_delta_rule(results, *args)
    return results


@every_dtype
@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 63, 64, 65, 200])
def test_every_length(device, dtype, tokens):
    *args, state = operands(device, dtype, 2, tokens)
    check(*args, state, None, True)
    check(*args, None, -0.75, False)


@every_dtype
@both_forms
@pytest.mark.parametrize(
    ("key_dim", "value_dim"), [(8, 8), (24, 136), (64, 72), (72, 64), (128, 128), (136, 8), (256, 40)]
)
def test_every_size_of_a_head(device, dtype, tokens, key_dim, value_dim):
    check(*operands(device, dtype, 1, tokens, 1, 3, key_dim, value_dim), None, True)


@either_half
def test_the_heads_of_the_27b_over_a_long_prompt(gpu, dtype):
    check(*operands(gpu, dtype, 2, 1100, 16, 48, 128, 128), None, True)


@either_half
@pytest.mark.parametrize("beta", [1.0, 1.9])
def test_keys_that_hardly_differ_and_nothing_forgotten(device, dtype, beta):
    args = alike_keys(device, dtype, beta)
    assert_is_delta_rule(tw.gated_delta_rule(*args), *args)


@either_half
@pytest.mark.parametrize("key_dim", [64, 128])
def test_a_batch_that_fills_the_gpu_gives_the_same_bits(gpu, dtype, key_dim):
    args = operands(gpu, dtype, 100, 200, key_dim=key_dim)
    assert_same_bits([each[-1:] for each in tw.gated_delta_rule(*args)], tw.gated_delta_rule(*(x[-1:] for x in args)))


@either_half
@both_forms
def test_extreme_gates_and_keys(device, dtype, tokens):
    q, k, v, g, beta, state = operands(device, dtype, 1, tokens)
    g[0, 1::7], g[0, 2::40], beta[0, ::5] = -200, -torch.inf, 0
    k[0, ::3], q[0, 1::9] = 0, 0
    k[0, 1::3] *= 3000
    check(q, k, 300 * v, g, beta, state, None, True)


@every_dtype
def test_pieces_agree_with_one_pass(device, dtype):
    *args, state = operands(device, dtype, 2, 170)
    outs, last = [], state
    for piece in zip(*(arg.split([70, 1, 1, 0, 16, 82], dim=1) for arg in args), strict=True):
        out, last = tw.gated_delta_rule(*piece, last, normalize=True)
        outs.append(out)
    assert_is_delta_rule([torch.cat(outs, dim=1), last], *args, state, None, True)


@both_forms
def test_sequences_and_heads_do_not_touch_each_other(device, tokens):
    q, k, v, g, beta, state = operands(device, torch.bfloat16, 3, tokens)
    q[0, 0, 0, 0] = k[2, 1, 1, 1] = v[1, 0, 3, 5] = g[1, 2, 2] = torch.nan
    out, last = tw.gated_delta_rule(q, k, v, g, beta, state, normalize=True)
    assert out[1, 2:, 2].isnan().all() and out[1, :, 3, 5].isnan().all() and not out[1, :, 3, :5].isnan().any()
    part = [q[1:2, :, :1], k[1:2, :, :1], v[1:2, :, :2], g[1:2, :, :2], beta[1:2, :, :2], state[1:2, :2]]
    assert_same_bits(check(*part, None, True), [out[1:2, :, :2], last[1:2, :2]])


@both_forms
def test_any_layout_gives_the_same_bits(device, tokens):
    args = operands(device, torch.bfloat16, 2, tokens)
    expected = tw.gated_delta_rule(*args)
    for place, arg in enumerate(args):
        sliced = torch.stack([arg.flatten(2)] * 3, dim=2)[:, :, 1].view(arg.shape)
        for view in [*layouts(arg).values(), sliced, arg.transpose(0, 1).contiguous().transpose(0, 1)]:
            assert_same_bits(tw.gated_delta_rule(*args[:place], view, *args[place + 1 :]), expected)


@both_forms
@pytest.mark.parametrize("gates", [torch.bfloat16, torch.float16, torch.float32])
def test_a_layer_forms_its_gates_and_updates_its_state(device, tokens, gates):
    q, k, v, g, _, state = operands(device, torch.bfloat16, 2, tokens)
    alpha, beta = (8 * torch.randn(2, *g.shape, device=device)).to(gates)
    rates, shifts, held = -torch.logspace(-3, 1, 4, device=device), torch.randn(4, device=device), state.clone()
    out = gated_delta_layer(q, k, v, alpha, beta, rates, shifts, held)
    g = rates * softplus(alpha.double() + shifts)
    assert_is_delta_rule([out, held], q, k, v, g, beta.double().sigmoid(), state, None, True)


@pytest.mark.parametrize(
    ("batch", "tokens", "value_heads", "value_dim"), [(0, 20, 4, 8), (2, 0, 4, 8), (2, 20, 0, 8), (2, 20, 4, 0)]
)
def test_empty(device, batch, tokens, value_heads, value_dim):
    *args, state = operands(device, torch.bfloat16, batch, tokens, 2, value_heads, 8, value_dim)
    assert torch.equal(check(*args, state)[1], state) and not check(*args)[1].any()


def test_which_form_runs():
    def form(dtype, tokens, key_dim=128):
        args = operands("meta", dtype, 4, tokens, key_dim=key_dim)
        return tw.explain(tw.gated_delta_rule, *args, gpu=tw.H100)["forward"].name

    assert form(torch.bfloat16, 17) == form(torch.float16, 8192, 8) == "chunked"
    assert form(torch.bfloat16, 16) == form(torch.float32, 8192) == form(torch.bfloat16, 8192, 136) == "recurrent"


@pytest.mark.parametrize("place", range(6))
def test_wanting_a_gradient_raises(device, operator, place):
    args, rule = operands(device, torch.float32, 1, 3), operator("gated_delta_rule")
    args[place].requires_grad_()
    with pytest.raises(RuntimeError, match="gated_delta_rule has no gradient"):
        rule(*args)
    with torch.no_grad():
        assert not rule(*args)[0].requires_grad


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(1, 3, 16)}, r"q must be 4-D \[B, T, Hk, D\], got shape \[1, 3, 16\]"),
        ({"q": torch.ones(1, 3, 2, 32).double()}, "q must be bfloat16, float16 or float32, got float64"),
        ({"k": torch.ones(1, 3, 2, 16)}, r"k must have shape .* = \[1, 3, 2, 32\], got \[1, 3, 2, 16\]"),
        ({"v": torch.ones(1, 3, 4, 32).half()}, "v must have the dtype of q, float32, got float16"),
        ({"v": torch.ones(1, 3, 3, 32)}, "v must have a multiple of q's heads.* got 3 and 2"),
        ({"v": torch.ones(1, 3, 4, 12)}, "v must have a multiple of 8 features, got 12"),
        (
            dict.fromkeys("qk", torch.ones(1, 3, 2, 264)),
            "q must have a multiple of 8 features, from that to 256, got 264",
        ),
        (dict.fromkeys("qk", torch.ones(1, 3, 0, 8)), "q's heads, which must be 1 or more, got 4 and 0"),
        ({"q": torch.ones(1).expand(1, 2**31, 2, 32)}, "q must have at most 1073741824 sequences, tokens and features"),
        ({"g": torch.ones(1, 3, 2)}, r"g must have shape \[B, T, Hv\] = \[1, 3, 4\], got \[1, 3, 2\]"),
        ({"beta": torch.ones(1, 3, 4).int()}, "beta must be bfloat16, float16 or float32, got int32"),
        ({"state": torch.ones(1, 4, 32, 32).half()}, "state must be float32, got float16"),
        ({"state": torch.ones(1, 2, 32, 32)}, r"state must have shape .* = \[1, 4, 32, 32\], got \[1, 2, 32, 32\]"),
        ({"scale": torch.nan}, "scale must be finite in float32, got nan"),
    ],
)
def test_bad_arguments_are_named(change, message):
    args = dict(zip(["q", "k", "v", "g", "beta", "state"], operands("cpu", torch.float32, 1, 3), strict=True))
    with pytest.raises(RuntimeError, match=f"gated_delta_rule: .*{message}"):
        tw.gated_delta_rule(**args | change)


def test_every_argument_must_be_on_the_device(gpu):
    args = operands(gpu, torch.float32, 1, 3)
    for place in range(1, 6):
        with pytest.raises(RuntimeError, match=r"must be on the device of q, cuda:\d, got cpu"):
            tw.gated_delta_rule(*args[:place], args[place].cpu(), *args[place + 1 :])
