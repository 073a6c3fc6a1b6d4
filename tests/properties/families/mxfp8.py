from functools import partial

import torch

import tilewright as tw
from tests.fp8.reference import E4M3, E5M2, INPUTS
from tests.mxfp8 import reference
from tests.properties.case import Case
from tests.properties.draw import SPECIAL_VALUES
from tests.properties.expectations import Satisfies, column_sums

BUDGET = 2**15


def options_of(draw):
    return {
        "dtype": draw.pick("dtype", [E4M3, E5M2]),
        "rounding": draw.pick("rounding", ["ceil", "floor"]),
        "swizzle": draw.flag("swizzle", 0.3),
    }


def shape_of(draw, needs_matrix, budget=BUDGET):
    return draw.shape(budget, [*[2] * 6, 3, 3, 4, 2 if needs_matrix else 1])


def mxfp8_quantize(draw):
    options = options_of(draw) | {"dim": draw.pick("dim", [-1, -2])}
    x = draw.wide_values(shape_of(draw, options["swizzle"] or options["dim"] == -2), draw.pick("source", INPUTS))
    return Case(partial(tw.mxfp8_quantize, **options), partial(reference.quantize, **options), [draw.stored(x)])


def mxfp8_quantize_both(draw):
    options, x = options_of(draw), draw.stored(draw.wide_values(shape_of(draw, True), draw.pick("source", INPUTS)))
    return Case(partial(tw.mxfp8_quantize_both, **options), partial(reference.quantize_both, **options), [x])


def mxfp8_dequantize(draw):
    dim, swizzle = draw.pick("dim", [-1, -2]), draw.flag("swizzle", 0.3)
    options = {"dtype": draw.pick("dtype", INPUTS), "dim": dim, "swizzle": swizzle}
    shape = shape_of(draw, swizzle or dim == -2)
    scale_shape = reference.quantize(torch.zeros(shape), dim=dim, swizzle=swizzle)[1].shape
    scales = draw.integers(*((0, 256) if draw.special else (110, 140)), scale_shape, torch.uint8).view(reference.E8M0)
    return Case(
        partial(tw.mxfp8_dequantize, **options),
        lambda data, scales: [reference.dequantize(data, scales, **options)],
        [draw.stored(draw.bits(shape, draw.pick("source", [E4M3, E5M2]))), draw.stored(scales)],
    )


def dbias(draw, function, both):
    options = options_of(draw)
    grad = draw.tensor(shape_of(draw, both or options["swizzle"]), draw.pick("source", INPUTS), specials=SPECIAL_VALUES)
    quantize = reference.quantize_both if both else reference.quantize
    return Case(
        partial(function, **options),
        lambda grad: [*quantize(grad, **options), column_sums(grad.double(), grad)],
        [grad],
    )


def gated(draw, function, both, backward=False):
    options, activation = options_of(draw), draw.pick("activation", ["silu", "gelu", "gelu_tanh"])
    shape, source = shape_of(draw, both or options["swizzle"], BUDGET // 4), draw.pick("source", INPUTS)
    x = draw.tensor([*shape[:-1], 2 * shape[-1]], source, 2, [torch.nan])
    args = [draw.tensor(shape, source, specials=[torch.nan]), x] if backward else [x]

    def expect(*args):
        exact, slack = (reference.gated_backward_within if backward else reference.gated_within)(*args, activation)
        ways = [(exact, slack), (exact.mT, slack.mT)] if both else [(exact, slack)]
        return [Satisfies(partial(reference.assert_quantizes, exact=e, slack=s, **options), 2) for e, s in ways]

    return Case(lambda *args: function(*args, activation, **options), expect, args)


BUILDERS = {builder.__name__: builder for builder in [mxfp8_quantize, mxfp8_quantize_both, mxfp8_dequantize]} | {
    name: partial(builder, function=getattr(tw, name), both="both" in name)
    for stem in ["mxfp8_quantize", "mxfp8_quantize_both"]
    for name, builder in [
        (f"{stem}_dbias", dbias),
        (f"{stem}_gated", gated),
        (f"{stem}_gated_backward", partial(gated, backward=True)),
    ]
}
