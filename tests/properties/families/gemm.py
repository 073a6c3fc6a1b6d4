from functools import partial

import torch

import tilewright as tw
from tests.gemm.cases import PRECISIONS, segment_formula
from tests.helpers.accuracy import cut_to_tf32
from tests.properties.case import differentiable
from tests.properties.draw import SPECIAL_VALUES


def precision_of(draw):
    """Whether TF32 is allowed, and a maker of operands."""
    precision = draw.pick("precision", ["bf16", *PRECISIONS])
    return precision == "tf32", partial(draw.tensor, dtype=PRECISIONS[precision], specials=SPECIAL_VALUES)


def segment_matmul(draw):
    tf32, tensor = precision_of(draw)
    rows, k, n = draw.sizes(2**21, ["k", "n"], 24, rows=40_000, k=1100, n=1100)
    groups = draw.named("groups", draw.size(min(2**17 // max(k * n, 1) + 2, 200 if draw.large else 9)))
    ptr = draw.indices(draw.offsets(groups, rows), stays_on_cpu=draw.flag("ptr_on_cpu", 0.2))
    # At this scale, no sum overflows float16.
    inputs, grad = tensor([rows, k], scale=0.25), tensor([rows, n], scale=0.25)
    other = tensor([groups, k, n], transposed=draw.flag("transposed"))
    return differentiable(
        draw,
        lambda inputs, other, bias, ptr: tw.segment_matmul(inputs, ptr, other, bias, tf32),
        lambda inputs, other, bias, ptr: segment_formula(inputs, ptr, other, bias),
        [inputs, other, tensor([groups, n]) if draw.flag("bias") else None],
        [grad],
        [ptr],
        plain=cut_to_tf32 if tf32 else None,
    )


def grouped_matmul(draw):
    tf32, tensor = precision_of(draw)
    count, biased = draw.pick("count", [0, *[1, 2, 3, 5] * 5]), draw.flag("bias")
    transposed = draw.pick("transposed", [None, None, "inputs", "others"])
    inputs, others, biases, grads = [], [], [], []
    for index in range(count):
        names = [f"{name}{index}" for name in "mkn"]
        m, k, n = draw.sizes(2**21 // count, names, 24, **dict(zip(names, [10_000, 10_000, 1100], strict=True)))
        inputs.append(tensor([m, k], scale=0.25, transposed=transposed == "inputs"))
        others.append(tensor([k, n], transposed=transposed == "others"))
        biases.append(tensor([n]) if biased else None)
        grads.append(tensor([m, n], scale=0.25))

    def function(*flat):
        return tw.grouped_matmul(flat[:count], flat[count : 2 * count], flat[2 * count :] if biased else None, tf32)

    def formula(*flat):
        return [torch.addmm(bias, a, b) if biased else a @ b for a, b, bias in (flat[i::count] for i in range(count))]

    return differentiable(draw, function, formula, inputs + others + biases, grads, plain=cut_to_tf32 if tf32 else None)


def linear(draw):
    tf32, tensor = precision_of(draw)
    rows, k, n = draw.sizes(2**21, ["k", "n"], 24, rows=3000, k=3000, n=5000)
    x, weight = tensor([rows, k], scale=0.25), tensor([n, k], transposed=draw.flag("transposed"))
    return differentiable(
        draw,
        partial(tw.linear, allow_tf32=tf32),
        torch.nn.functional.linear,
        [x, weight, tensor([n]) if draw.flag("bias") else None],
        [tensor([rows, n], scale=0.25)],
        plain=cut_to_tf32 if tf32 else None,
    )


BUILDERS = {builder.__name__: builder for builder in [segment_matmul, grouped_matmul, linear]}
