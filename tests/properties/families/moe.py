from functools import partial

import torch

import tilewright as tw
from tests.moe.reference import ACTIVATIONS, Fp8Segments, experts_formula, gather_sum_formula, stable_sort
from tests.properties.case import Case, differentiable
from tests.properties.draw import ALL_FLOATS, FLOATS, HALVES, SPECIAL_VALUES
from tests.properties.expectations import Near


def expert_ids(draw, tokens, k, experts):
    """Some may name no expert, and some experts get no token."""
    low, high = draw.pick("ids", [(0, experts), (0, experts), (-1, experts + 1), (experts // 2, experts)])
    return draw.integers(low, max(high, low + 1), [tokens, k])


def moe_experts(draw):
    dtype = draw.pick("dtype", HALVES + ALL_FLOATS)
    experts, k = draw.pick("experts", [0, *[1, 2, 3, 5] * 8, 17]), draw.pick("k", [0, *[1, 2, 2, 3] * 8])
    tokens, width, inner = draw.sizes(2**20 // max(k, 1), ["width", "inner"], 24, tokens=3000, width=600, inner=600)
    options = {
        "activation": draw.pick("activation", [*ACTIVATIONS, "gpt_oss"]),
        "limit": draw.pick("limit", [None] * 3 + [0.75]),
        "interleaved": draw.pick("interleaved", [False, False, True]),
    }
    index = expert_ids(draw, tokens, k, experts)

    # Small enough that no gradient overflows float16, even if all have one sign.
    scales = [1 / max(size, 1) ** (1 if draw.spread == "positive" else 0.5) for size in (width, inner)]
    hidden, gate_up = draw.values([tokens, width], dtype), draw.values([experts, 2 * inner, width], dtype, scales[0])
    down = draw.values([experts, width, inner], dtype, scales[1])
    biases = [draw.values([experts, size], dtype) for size in (2 * inner, width) if draw.flag("bias")]
    if options["limit"]:  # the first product is then exact, so that no rounding moves a value across the limit
        hidden = hidden.sign() * (draw.integers(0, max(width, 1), hidden.shape) < 8)
        gate_up = (draw.integers(-2, 3, gate_up.shape) / 4).to(dtype)
        biases = [bias.round() for bias in biases]
    weights = draw.values([tokens, k], draw.pick("weights_dtype", [dtype, torch.promote_types(dtype, torch.float32)]))
    if draw.special:  # what is never read
        weights[(index < 0) | (index >= experts)] = torch.nan
        for per_expert in (gate_up, down, *biases):
            per_expert[~torch.isin(torch.arange(experts), index)] = torch.nan

    operands = [draw.stored(t, distinct=draw.special) for t in (hidden, weights, gate_up, down, *biases)]
    return differentiable(
        draw,
        lambda hidden, *rest: tw.moe_experts(hidden, rest[-1], *rest[:-1], **options, allow_tf32=False),
        lambda *args: experts_formula(args[-1], *args[:-1], **options),
        operands,
        [draw.tensor([tokens, width], dtype, 0.125)],
        [draw.indices(index)],
        magnitude=lambda *args: experts_formula(
            args[-1], *args[:-1], activation=torch.positive, interleaved=options["interleaved"]
        ),
    )


def moe_dispatch(draw):
    dtype, experts = draw.pick("dtype", ALL_FLOATS), draw.named("experts", draw.size(8192))
    tokens, k, width = draw.sizes(2**15, ["width"], tokens=20_000, k=9, width=3000)
    index = draw.indices(expert_ids(draw, tokens, k, experts))
    hidden, grad = (draw.tensor([rows, width], dtype, specials=SPECIAL_VALUES) for rows in (tokens, tokens * k))
    function, formula = (
        lambda hidden, index, dispatch=dispatch: dispatch(hidden, index, experts)[0]
        for dispatch in (tw.moe_dispatch, stable_sort)
    )
    rows = differentiable(draw, function, formula, [hidden], [grad], [index])

    def and_exact_results(of_rows, dispatch):
        return lambda operands, grads, ids: [*dispatch(*operands, *ids, experts), *of_rows(operands, grads, ids)]

    return Case(
        and_exact_results(rows.call, tw.moe_dispatch), and_exact_results(rows.reference, stable_sort), rows.args
    )


def moe_combine(draw):
    dtype = draw.pick("dtype", ALL_FLOATS)
    tokens, k, width = draw.sizes(2**15, ["width"], tokens=5000, k=40, width=3000)
    rows = max(tokens * k + draw.pick("spare_rows", [0, 0, 3, -3]), 0)
    positions = torch.randperm(max(rows, tokens * k) + 2, generator=draw.generator)[: tokens * k].view(tokens, k) - 1
    positions.clamp_(max=rows)

    def formula(values, weights, positions):
        token, slot = torch.where((positions >= 0) & (positions < rows))
        terms = values[positions[token, slot]]
        terms = terms if weights is None else (terms * weights[token, slot, None]).to(values.dtype)
        return values.new_zeros(tokens, k, width).index_put((token, slot), terms).sum(1)

    tensor = partial(draw.tensor, specials=SPECIAL_VALUES)
    weights = tensor([tokens, k], draw.pick("weights_dtype", [dtype, torch.promote_types(dtype, torch.float32)]))
    return differentiable(
        draw,
        lambda values, weights, positions: tw.moe_combine(values, positions, weights),
        formula,
        [tensor([rows, width], dtype), weights if draw.flag("weighted", 0.7) else None],
        [tensor([tokens, width], dtype)],
        [draw.indices(positions)],
    )


def gather_sum(draw):
    dtype = draw.pick("dtype", ALL_FLOATS)
    entries, width = draw.sizes(2**15, ["width"], entries=20_000, width=1200)
    rows, segments = (draw.named(name, draw.size(2**16 // max(width, 64))) for name in ("rows", "segments"))
    ptr = draw.offsets(segments, entries if rows else 0)
    index = draw.integers(0, max(rows, 1), [entries])
    index[: ptr[0]], index[ptr[-1] :] = -7, rows  # never read

    def formula(values, weights, index, ptr):
        return gather_sum_formula(values, index, ptr, values.new_ones(entries) if weights is None else weights)

    tensor = partial(draw.tensor, specials=SPECIAL_VALUES)
    weights = tensor([entries], draw.pick("weights_dtype", [dtype, torch.promote_types(dtype, torch.float32)]))
    return differentiable(
        draw,
        lambda values, weights, index, ptr: tw.gather_sum(values, index, ptr, weights),
        formula,
        [tensor([rows, width], dtype), weights if draw.flag("weighted", 0.7) else None],
        [tensor([segments, width], dtype)],
        [draw.indices(index), draw.indices(ptr)],
    )


def segment_matmul_fp8(draw):
    dtype = draw.pick("dtype", [torch.float8_e4m3fn] * 3 + [torch.float8_e4m3fnuz])
    out_dtype, groups = draw.pick("out_dtype", FLOATS), draw.named("groups", draw.size(6))
    rows, k, n = draw.sizes(2**22, ["k", "n"], 48, rows=3000, k=1100, n=600)
    down, across = -(-k // 128), -(-n // 128)

    def codes(shape, **layout):
        return draw.stored(draw.values(shape, torch.float32, 30, [torch.nan]).to(dtype), **layout)

    def scales(shape):
        return draw.stored((draw.normal(shape) / 2).exp() / 100, transposed=draw.random.random() < 0.5)

    inputs, other = codes([rows, k]), codes([groups, k, n], transposed=draw.flag("transposed", 0.8))
    ptr = draw.indices(draw.offsets(groups, rows), stays_on_cpu=draw.flag("ptr_on_cpu", 0.2))
    return Case(
        lambda *args: tw.segment_matmul_fp8(*args, out_dtype),
        lambda *args: [Near.by_error_rule(*Fp8Segments(*args).references(out_dtype))],
        [inputs, scales([rows, down]), ptr, other, scales([groups, down, across])],
    )


BUILDERS = {
    builder.__name__: builder for builder in [moe_experts, moe_dispatch, moe_combine, gather_sum, segment_matmul_fp8]
}
