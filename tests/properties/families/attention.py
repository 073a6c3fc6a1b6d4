from functools import partial

import torch

import tilewright as tw
from tests.attention.reference import Problem, references
from tests.properties.case import Case, as_list
from tests.properties.draw import ALL_FLOATS, HALVES
from tests.properties.expectations import Near


def options_of(draw):
    sides = [-1, -1, -1, 0, draw.size(20), draw.size(600)]
    options = {
        "causal": draw.flag("causal", 0.4),
        "window_size": (draw.pick("left", sides), draw.pick("right", sides)),
        "softcap": draw.pick("softcap", [0.0] * 4 + [1.0, 30.0]),
        "deterministic": draw.flag("deterministic", 0.8),
    }
    scale = draw.pick("softmax_scale", [None] * 12 + [0.0, -0.1, 0.02, 0.3])
    return options if scale is None else options | {"softmax_scale": scale}


def bounds_of(draw, packed, batch, queries, keys):
    """The two arguments that bound the sequences or the keys, and [B, Sk]: which keys lie outside."""
    if packed:
        sequences = draw.pick("sequences", [0, *[1, 2, 3, 6] * 6])
        first = draw.offsets(sequences, queries)
        second = first if queries == keys and draw.flag("same_offsets") else draw.offsets(sequences, keys)
        first[0] = second[0] = 0
        starts, ends = second[:1], second[-1:]
    else:
        starts, ends = draw.integers(0, keys + 1, [2, batch]).sort(0).values
        first, second = starts if draw.flag("key_start", 0.25) else None, ends if draw.flag("key_end", 0.25) else None
        starts, ends = starts * (first is not None), ends if second is not None else torch.full_like(ends, keys)
    return [first, second], (torch.arange(keys) < starts[:, None]) | (torch.arange(keys) >= ends[:, None])


def attention(draw, name):
    packed, with_lse = "varlen" in name, name.endswith("lse")
    dtype = draw.pick("dtype", HALVES * 6 + ALL_FLOATS)
    dim = draw.pick("dim", [64, 128, 256, *(8 * draw.random.randint(1, most) for most in (4, 8, 16, 32))])
    batch = 1 if packed else draw.pick("batch", [0, *[1, 1, 2, 3] * 10])
    key_heads, group = draw.pick("key_heads", [1, 1, 2]), draw.pick("group", [1, 1, 1, 2, 2, 3, 8])
    heads, backward = key_heads * group, draw.pick("gradient_chance", [1] * 9 + [0]) > 0
    # The references take time for each score, and for each feature.
    budget = 2**23 // (max(batch, 1) * heads * (dim + 128))
    while True:
        queries, keys = draw.size(1100), draw.size(2600)
        keys = queries if draw.random.random() < 0.3 else keys
        if (queries + 16) * (keys + 16) <= max(budget, 1024) * (16 if draw.large else 1):
            break
    queries, keys, options = draw.named("queries", queries), draw.named("keys", keys), options_of(draw)
    bounds, outside = bounds_of(draw, packed, batch, queries, keys)
    limits = [max(ptr.diff().tolist(), default=0) + draw.pick("slack", [0, 0, 1, 500]) for ptr in bounds if packed]

    q, grad_out = (draw.values([batch, queries, heads, dim], dtype, scale) for scale in (1, 0.25))
    k, v = (draw.values([batch, keys, key_heads, dim], dtype) for _ in "kv")
    if draw.special:
        k[outside] = v[outside] = torch.nan
    tensors = [q, k, v, grad_out]
    if with_lse and draw.flag("grad_lse"):
        tensors.append(draw.values([batch, heads, queries], torch.promote_types(dtype, torch.float32), 0.25))
    tensors = [draw.stored(tensor[0] if packed else tensor, distinct=draw.special) for tensor in tensors]
    on_cpu = draw.flag("bounds_on_cpu", 0.2)
    bounds = [None if ptr is None else draw.stored(ptr.int(), distinct=True, stays_on_cpu=on_cpu) for ptr in bounds]

    def extras(bounds):
        ranges = {name: ptr for name, ptr in zip(["key_start", "key_end"], bounds, strict=True) if ptr is not None}
        return ((*bounds, *limits), options) if packed else ((), options | ranges)

    def call(tensors, bounds):
        leaves, grads = [tensor.requires_grad_(backward) for tensor in tensors[:3]], tensors[3:]
        cu_seqlens, keywords = extras(bounds)
        outputs = as_list(getattr(tw, name)(*leaves, *cu_seqlens, **keywords))
        gradients = torch.autograd.grad(outputs[: len(grads)], leaves, grads) if backward else []
        return [*(output.detach() for output in outputs), *gradients]

    def expect(tensors, bounds):
        problem = Problem(*[*tensors, None][:5], *extras(bounds))
        sees, rules = references(problem)
        expected = [Near.by_error_rule(*rule) for rule in rules]
        expected[1].exact = expected[1].exact.where(sees, -torch.inf)
        return expected[: 1 + with_lse] + (expected[2:] if backward else [])

    unordered = () if options["deterministic"] else (1 + with_lse,)
    return Case(call, expect, [tensors, bounds], dtype not in HALVES, unordered)


BUILDERS = {
    name: partial(attention, name=name)
    for name in ["attention", "attention_with_lse", "attention_varlen", "attention_varlen_with_lse"]
}
