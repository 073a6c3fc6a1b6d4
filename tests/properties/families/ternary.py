import torch
from torch.nn.functional import linear

import tilewright as tw
from tests.helpers.promises import as_bytes
from tests.properties.case import Case, differentiable
from tests.properties.draw import FLOATS, HALVES
from tests.properties.expectations import Near
from tests.ternary import reference


def matrix_of(draw, budget):
    """The group, and the rows and columns of the weights. Eight groups make rows of a multiple of 16 bytes."""
    group = draw.pick("group", [128, 128, 64])
    step = draw.random.choice([4, 8, 8]) if draw.aligned else 1
    rows, steps = draw.sizes(budget // (group * step), rows=8000, steps=40 // step)
    return group, rows, draw.named("cols", steps * step * group)


def packed_of(draw, group, rows, cols, any_scale=False, bits=2):
    groups = draw.bits([rows, cols // group, 2 + group * bits // 8], torch.uint8)
    if not any_scale:
        groups[..., :2] = as_bytes((draw.normal([rows, cols // group]) / 16).half())
    # Repeating a row's first byte would make any scale at all.
    return draw.stored(groups.flatten(1), distinct=True)


def unpacked(packed, dtype, group):
    return Near(reference.dequantize(packed, group).to(dtype).double(), dtype)


def pq2_quantize(draw):
    group, *shape = matrix_of(draw, 2**16)
    weight = draw.tensor(shape, draw.pick("dtype", FLOATS), draw.pick("scale", [1, 0.375, 1e-6, 1e3]))
    return Case(
        lambda weight: tw.pq2_quantize(weight, group), lambda weight: [reference.quantize(weight, group)], [weight]
    )


def pq2_dequantize(draw):
    (group, *shape), dtype = matrix_of(draw, 2**16), draw.pick("dtype", FLOATS)
    return Case(
        lambda packed: tw.pq2_dequantize(packed, dtype, group),
        lambda packed: [unpacked(packed, dtype, group)],
        [packed_of(draw, group, *shape, draw.special)],
    )


def pq2_embedding(draw):
    (group, rows, cols), dtype = matrix_of(draw, 2**16), draw.pick("dtype", FLOATS)
    shape = [draw.size(9) for _ in range(draw.pick("rank", [0, 1, 1, 2]))] if rows else [0]

    def expect(ids, packed):
        return [Near(unpacked(packed, dtype, group).exact[ids.long()], dtype)]

    args = [draw.indices(draw.integers(0, max(rows, 1), shape)), packed_of(draw, group, rows, cols, draw.special)]
    return Case(lambda ids, packed: tw.pq2_embedding(ids, packed, dtype, group), expect, args)


def pq2_linear(draw):
    dtype, (group, rows, cols) = draw.pick("dtype", HALVES + FLOATS), matrix_of(draw, 2**16)
    tokens = draw.named("tokens", draw.size(draw.random.choice([9, 40, 300])))
    lead = draw.pick("lead", [[tokens]] * 6 + [[], [2, tokens // 2]])
    bits = draw.pick("bits", [2, 2, 2, 1]) if group == 128 else 2

    def formula(x, bias, packed, of_weight=torch.positive):
        packed = reference.in_two_bits(packed) if bits == 1 else packed
        return linear(x, of_weight(reference.dequantize(packed, group)).to(x.dtype), bias)

    return differentiable(
        draw,
        lambda x, bias, packed: tw.pq2_linear(x, packed, bias, group, bits),
        formula,
        [
            draw.tensor([*lead, cols], dtype, specials=[torch.nan]),
            draw.tensor([rows], dtype) if draw.flag("bias") else None,
        ],
        [draw.tensor([*lead, rows], dtype, specials=[torch.nan])],
        [packed_of(draw, group, rows, cols, bits=bits)],
        magnitude=lambda *args: formula(*args, torch.abs),
    )


BUILDERS = {builder.__name__: builder for builder in [pq2_quantize, pq2_dequantize, pq2_embedding, pq2_linear]}
