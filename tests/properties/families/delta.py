import torch

import tilewright as tw
from tests.delta import reference
from tests.properties.case import Case
from tests.properties.draw import FLOATS, HALVES
from tests.properties.expectations import Near
from tests.properties.stored import Stored


def gated_delta_rule(draw):
    dtype, normalize = draw.pick("dtype", HALVES + FLOATS), draw.flag("normalize", 0.7)
    batch, key_heads, group = (draw.pick(name, [1, 1, 2, 3]) for name in ("batch", "key_heads", "group"))
    tokens, key_runs, value_runs = draw.sizes(2**12, tokens=200, key_runs=32, value_runs=20)
    key_dim, scale = 8 * max(key_runs, 1), draw.pick("scale", [None, None, 1.0, -0.01])
    gates = [batch, tokens, key_heads * group]

    def heads():  # longer keys would make the rule diverge
        values = draw.values([batch, tokens, key_heads, key_dim], torch.float32)
        return draw.stored((values if normalize else values / (values.norm(dim=3, keepdim=True) + 0.1)).to(dtype))

    args = [heads(), heads(), draw.tensor([*gates, 8 * value_runs], dtype)]
    g = -draw.normal(gates).abs() * draw.pick("forgetting", [0, 0.01, 1, 30])
    args += [draw.stored(values.to(draw.random.choice(FLOATS))) for values in (g, draw.normal(gates).sigmoid())]
    args.append(draw.tensor([batch, gates[2], key_dim, 8 * value_runs], torch.float32) if draw.flag("state") else None)
    return Case(
        lambda *args: list(tw.gated_delta_rule(*args, scale, normalize)),
        lambda *args: [Near.by_error_rule(*each) for each in reference.rule_and_baseline(*args, scale, normalize)],
        args,
    )


def causal_conv_silu(draw):
    dtype, taps, batch = draw.pick("dtype", FLOATS), draw.pick("taps", [4, 4, 3, 2, 1]), draw.pick("batch", [1, 2, 3])
    tokens, channels = draw.sizes(2**15, ["channels"], tokens=300, channels=3000)
    earlier = draw.values([batch, taps - 1, channels], dtype)
    state = (
        Stored.of(earlier, earlier.stride(), draw.random.choice([0, 1, 8]), written=True)
        if draw.flag("state")
        else None
    )

    def expect(x, weight, state):
        out = Near.by_error_rule(*reference.convolution_and_baseline(x, weight, state))
        return [out] if state is None else [out, reference.convolution(x, weight, state)[1]]

    return Case(
        lambda x, weight, state: [tw.causal_conv_silu(x, weight, state)] + [state] * (state is not None),
        expect,
        [
            draw.tensor([batch, tokens, channels], dtype, specials=[torch.nan]),
            draw.tensor([channels, taps], draw.random.choice(FLOATS)),
            state,
        ],
    )


BUILDERS = {builder.__name__: builder for builder in [gated_delta_rule, causal_conv_silu]}
