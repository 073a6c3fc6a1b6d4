from functools import partial

import torch

import tilewright as tw
from tests.attention.reference import Problem, random_ranges, references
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
    elif draw.flag("ranges", 0.3) and batch and queries:
        first, second = map(torch.tensor, random_ranges(draw.random, batch, queries, keys).values())
        starts, ends = first[:, 0], second[:, -1]
    else:
        starts, ends = draw.integers(0, keys + 1, [2, batch]).sort(0).values
        first, second = starts if draw.flag("key_start", 0.25) else None, ends if draw.flag("key_end", 0.25) else None
        starts, ends = starts * (first is not None), ends if second is not None else torch.full_like(ends, keys)
    return [first, second], (torch.arange(keys) < starts[:, None]) | (torch.arange(keys) >= ends[:, None])


def dims_of(draw):
    """Of the keys, and of the values."""

    def dims():
        return [64, 128, 256, *(8 * draw.random.randint(1, most) for most in (4, 8, 16, 24, 32))]

    dim = draw.pick("dim", dims())
    return dim, draw.pick("value_dim", dims()) if draw.flag("other_value_dim", 0.3) else dim


def expected_of(problem):
    sees, rules = references(problem)
    expected = [Near.by_error_rule(*rule) for rule in rules]
    expected[1].exact = expected[1].exact.where(sees, -torch.inf)
    return expected


def attention(draw, name):
    packed, with_lse = "varlen" in name, name.endswith("lse")
    dtype, (dim, value_dim) = draw.pick("dtype", HALVES * 6 + ALL_FLOATS), dims_of(draw)
    batch = 1 if packed else draw.pick("batch", [0, *[1, 1, 2, 3] * 10])
    key_heads, group = draw.pick("key_heads", [1, 1, 2]), draw.pick("group", [1, 1, 1, 2, 2, 3, 8])
    heads, backward = key_heads * group, draw.pick("gradient_chance", [1] * 9 + [0]) > 0
    # The references take time for each score, and for each feature.
    budget = 2**23 // (max(batch, 1) * heads * (max(dim, value_dim) + 128))
    while True:
        queries, keys = draw.size(1100), draw.size(2600)
        keys = queries if draw.random.random() < 0.3 else keys
        if (queries + 16) * (keys + 16) <= max(budget, 1024) * (16 if draw.large else 1):
            break
    queries, keys, options = draw.named("queries", queries), draw.named("keys", keys), options_of(draw)
    bounds, outside = bounds_of(draw, packed, batch, queries, keys)
    limits = [max(ptr.diff().tolist(), default=0) + draw.pick("slack", [0, 0, 1, 500]) for ptr in bounds if packed]

    q, grad_out = (draw.values([batch, queries, heads, d], dtype, scale) for d, scale in [(dim, 1), (value_dim, 0.25)])
    k, v = (draw.values([batch, keys, key_heads, d], dtype) for d in (dim, value_dim))
    if draw.special:
        k[outside] = v[outside] = torch.nan
    tensors = [q, k, v, grad_out]
    if with_lse and draw.flag("grad_lse"):
        tensors.append(draw.values([batch, heads, queries], torch.promote_types(dtype, torch.float32), 0.25))
    tensors = [draw.stored(tensor[0] if packed else tensor, distinct=draw.special) for tensor in tensors]
    on_cpu = draw.flag("bounds_on_cpu", 0.2)
    bounds = [None if ptr is None else draw.stored(ptr.int(), distinct=True, stays_on_cpu=on_cpu) for ptr in bounds]

    dropout_p, seed = draw.pick("dropout_p", [0.0] * 5 + [0.25]), draw.random.getrandbits(63)

    def extras(tensors, bounds):
        ranges = {name: ptr for name, ptr in zip(["key_start", "key_end"], bounds, strict=True) if ptr is not None}
        dropout = {"dropout_p": dropout_p, "dropout_seed": torch.tensor([seed], device=tensors[0].device)}
        keywords = options | (dropout if dropout_p else {})
        return ((*bounds, *limits), keywords) if packed else ((), keywords | ranges)

    def call(tensors, bounds):
        leaves, grads = [tensor.requires_grad_(backward) for tensor in tensors[:3]], tensors[3:]
        cu_seqlens, keywords = extras(tensors, bounds)
        outputs = as_list(getattr(torch.ops.tilewright if dropout_p else tw, name)(*leaves, *cu_seqlens, **keywords))
        gradients = torch.autograd.grad(outputs[: len(grads)], leaves, grads) if backward else []
        return [*(output.detach() for output in outputs), *gradients]

    def expect(tensors, bounds):
        expected = expected_of(Problem(*[*tensors, None][:5], *extras(tensors, bounds)))
        return expected[: 1 + with_lse] + (expected[2:] if backward else [])

    unordered = () if options["deterministic"] else (1 + with_lse,)
    return Case(call, expect, [tensors, bounds], dtype not in HALVES, unordered)


def paged(draw, name):
    dtype, (dim, value_dim) = draw.pick("dtype", HALVES * 6 + ALL_FLOATS), dims_of(draw)
    key_heads, group, options = draw.pick("key_heads", [1, 2]), draw.pick("group", [1, 2, 3]), options_of(draw)
    queries, keys = draw.sizes(2**22 // (key_heads * group * (dim + 128)), least=16, queries=300, keys=2600)
    (cu_q, cu_k), _ = bounds_of(draw, True, 1, queries, keys)
    longest, size = max(cu_q.diff().tolist(), default=0), draw.pick("page_size", [16, 16, 48, 64, 256])
    q = draw.values([queries, key_heads * group, dim], dtype)
    k, v = (draw.values([keys, key_heads, d], dtype) for d in (dim, value_dim))
    cu_seqlens = (cu_q.int(), cu_k.int(), longest, keys)
    with torch.random.fork_rng([]):
        torch.manual_seed(draw.random.getrandbits(32))
        _, *caches, table, cu_q, lengths, _ = Problem(q, k, v, q, None, cu_seqlens).in_pages(size)
    tensors, on_cpu = [draw.stored(tensor, distinct=True) for tensor in (q, *caches)], draw.flag("bounds_on_cpu", 0.2)
    bounds = [draw.stored(tensor, distinct=True, stays_on_cpu=on_cpu) for tensor in (table, cu_q, lengths)]

    def call(tensors, bounds):
        return as_list(getattr(tw, name)(*tensors, *bounds, longest, **options))

    def expect(tensors, _):
        q = tensors[0]
        grad_out = q.new_zeros(*q.shape[:2], value_dim)
        return expected_of(Problem(q, k.to(q), v.to(q), grad_out, None, cu_seqlens, options))[
            : 1 + name.endswith("lse")
        ]

    return Case(call, expect, [tensors, bounds], dtype not in HALVES)


BUILDERS = {
    name: partial(attention, name=name)
    for name in ["attention", "attention_with_lse", "attention_varlen", "attention_varlen_with_lse"]
}
BUILDERS |= {name: partial(paged, name=name) for name in ["attention_paged", "attention_paged_with_lse"]}
