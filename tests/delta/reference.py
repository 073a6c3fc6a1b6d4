"""The delta rule and its convolution, from their definitions."""

import torch
from torch.nn.functional import logsigmoid, pad, silu

from tests.helpers.accuracy import assert_error_rule


def delta_rule(q, k, v, g, beta, state=None, scale=None, normalize=False):
    """The state is float32 or float64. Below that, each product's operands are rounded to q's dtype."""
    dtype, real = q.dtype, torch.promote_types(q.dtype, torch.float32)

    def operand(tensor):
        return tensor.to(dtype).to(real)

    q, k, v, g, beta = (tensor.to(real) for tensor in (q, k, v, g, beta))
    if normalize:
        q, k = (operand(x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for x in (q, k))
    state = q.new_zeros(len(q), v.shape[2], q.shape[3], v.shape[3]) if state is None else state.to(real)
    out = torch.empty_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = operand(v[:, t] - (k[:, t, :, :, None] * operand(state)).sum(2))
        state = state + k[:, t, :, :, None] * operand(beta[:, t, :, None] * error)[:, :, None]
        out[:, t] = (q[:, t, :, :, None] * operand(state)).sum(2)
    return (out * (q.shape[3] ** -0.5 if scale is None else scale)).to(dtype), state


def rule_and_baseline(q, k, v, g, beta, state=None, scale=None, normalize=False):
    """For the output and for the state: float64's, plain PyTorch's, and the size of what is summed."""
    exact = delta_rule(q.double(), k, v, g, beta, state, scale, normalize)
    return zip(
        exact, delta_rule(q, k, v, g, beta, state, scale, normalize), [each.abs() for each in exact], strict=True
    )


def assert_is_delta_rule(results, *args):
    for name, actual, expected in zip(("out", "state"), results, rule_and_baseline(*args), strict=True):
        assert_error_rule(actual, *expected, name=name)


def operands(device, dtype, batch, tokens, key_heads=2, value_heads=4, key_dim=32, value_dim=32):
    """With heads that forget within a token, and heads that hardly do. Keys are at most about a unit long."""
    q, k = torch.randn(2, batch, tokens, key_heads, key_dim, device=device) * (0.8 * key_dim**-0.5)
    v = torch.randn(batch, tokens, value_heads, value_dim, device=device)
    g = logsigmoid(torch.randn(batch, tokens, value_heads, device=device)) * torch.logspace(
        -3, 1, value_heads, device=device
    )
    state = torch.randn(batch, value_heads, key_dim, value_dim, device=device)
    return q.to(dtype), k.to(dtype), v.to(dtype), g, torch.rand_like(g).to(dtype), state


def alike_keys(device, dtype, beta):
    """The hardest system for the chunked form: nothing decays, and near 2 its updates are large and cancel."""
    q, k, v, g, _, state = (each.to(device) for each in operands("cpu", dtype, 1, 200))
    return q, k[:, :1] + k / 4, v, torch.zeros_like(g), torch.full_like(g, beta), state, None, True


def convolution(x, weight, state=None, activation=silu):
    """In float32 or float64, and rounded once."""
    real, taps = torch.promote_types(x.dtype, torch.float32), weight.shape[1]
    tokens = pad(x, (0, 0, taps - 1, 0)) if state is None else torch.cat([state.to(x.dtype), x], dim=1)
    sums = sum(tokens[:, tap : tap + x.shape[1]].to(real) * weight[:, tap].to(real) for tap in range(taps))
    return activation(sums).to(x.dtype), tokens[:, x.shape[1] :]


def convolution_and_baseline(x, weight, state=None):
    magnitude = convolution(x.double().abs(), weight.abs(), None if state is None else state.abs(), torch.positive)
    return convolution(x.double(), weight, state)[0], convolution(x, weight, state)[0], magnitude[0]
