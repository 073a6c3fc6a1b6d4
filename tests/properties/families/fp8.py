from functools import partial

import torch

import tilewright as tw
from tests.fp8 import reference
from tests.fp8.reference import ACTIVATIONS, FORMATS, INPUTS, transposed
from tests.properties.case import Case, as_list
from tests.properties.draw import SPECIAL_VALUES
from tests.properties.expectations import Near, Satisfies, column_sums, finite
from tests.properties.stored import INTEGERS

BUDGET = 2**16
ANY_RANK, MATRICES = [0, 1, *[2] * 8, 3, 3, 4], [*[2] * 6, 3, 3, 4]
BLOCKS = [(1, 128), (128, 128), (1, -1)]


def scalar(draw, value, **roles):
    return draw.stored(torch.full(draw.random.choice([[], [1]]), value, dtype=torch.float32), **roles)


def scale_of(draw):
    unusual = [0.0, -1.5, 1e-42, 3e38, *SPECIAL_VALUES] if draw.special else []
    return scalar(draw, draw.random.choice([1.0, *(2 ** draw.random.uniform(-8, 8) for _ in range(9)), *unusual]))


def amax_of(draw):
    return scalar(draw, draw.random.choice([0.0, 0.0, 30.0]), written=True) if draw.flag("amax", 0.7) else None


def raised(amax, x):
    return torch.maximum(amax, reference.amax(x).view(amax.shape))


def output(draw, shape, dtype):
    return draw.stored(draw.bits(shape, dtype), written=True)


def transposed_shape(shape):
    return transposed(torch.empty(shape, device="meta")).shape


def noop_of(draw, passed):
    """Whether the call is skipped, and the argument that says so."""
    value = draw.pick("noop", [None, None, 0.0, 1.0]) if passed else None
    return value == 1, None if value is None else scalar(draw, value)


def casts(draw, name):
    """One tensor, or lists of them; with new outputs, or the caller's."""
    source, dtype, passed = draw.pick("source", INPUTS), draw.pick("dtype", FORMATS), draw.flag("passed", 0.3)
    multi, both = name == "fp8_multi_cast_transpose", name != "fp8_cast"
    if multi:
        count = draw.pick("count", [1, 2, 3, 5])
        names = [[f"rows{index}", f"cols{index}"] for index in range(count)]
        shapes = [draw.sizes(BUDGET // count, pair, **dict.fromkeys(pair, 3000)) for pair in names]
    else:
        shapes = [draw.shape(BUDGET, ANY_RANK)]
    xs = [draw.stored(draw.wide_values(shape, source)) for shape in shapes]
    scales, amaxes = [scale_of(draw) for _ in xs], [amax_of(draw) for _ in xs]
    skipped, noop = noop_of(draw, passed)
    kinds = [shapes, [transposed_shape(shape) for shape in shapes]][: 1 + both] if passed else []
    outs = [[output(draw, shape, dtype) for shape in kind] for kind in kinds]

    def call(xs, scales, amaxes, noop, outs):
        amaxes = [amax for amax in amaxes if amax is not None]
        if multi:
            data, data_t = tw.fp8_multi_cast_transpose(xs, scales, dtype, amaxes or None, noop, *outs)
            return data + data_t + amaxes
        results = getattr(tw, name)(*xs, *scales, dtype, *amaxes or [None], noop, *(out for (out,) in outs))
        return as_list(results) + amaxes

    def expect(xs, scales, amaxes, _, outs):
        if skipped:
            return [tensor for tensors in (*outs, amaxes) for tensor in tensors if tensor is not None]
        data = [reference.cast(x, scale, dtype) for x, scale in zip(xs, scales, strict=True)]
        maxima = [raised(amax, x) for amax, x in zip(amaxes, xs, strict=True) if amax is not None]
        return data + [transposed(codes) for codes in data if both] + maxima

    return Case(call, expect, [xs, scales, amaxes, noop, outs])


def fp8_cast_transpose_dbias(draw):
    source, dtype = draw.pick("source", INPUTS), draw.pick("dtype", FORMATS)
    grad = draw.tensor(draw.shape(BUDGET, ANY_RANK), source, specials=SPECIAL_VALUES)

    def expect(grad, scale, amax):
        data = reference.cast(grad, scale, dtype)
        return [data, transposed(data), column_sums(grad.double(), grad), raised(amax, grad)]

    return Case(
        lambda grad, scale, amax: [*tw.fp8_cast_transpose_dbias(grad, scale, dtype, amax), amax],
        expect,
        [grad, scale_of(draw), scalar(draw, 0.0, written=True)],
    )


def fp8_cast_transpose_dact_dbias(draw):
    source, dtype = draw.pick("source", INPUTS), draw.pick("dtype", FORMATS)
    activation, shape = draw.pick("activation", list(ACTIVATIONS)), draw.shape(BUDGET // 2, ANY_RANK)
    nan = [] if activation == "relu" else [torch.nan]  # where relu has no slope, PyTorch drops a NaN

    def expect(grad, x, scale, amax):
        exact = reference.input_gradient(activation, grad.double(), x.double())
        slack = reference.DERIVATIVE_ERROR * grad.double().abs()

        def check_codes(data, data_t):
            reference.assert_casts_within(data, exact, slack, scale)
            assert data.dtype == dtype and torch.equal(data_t.view(torch.uint8), transposed(data).view(torch.uint8))

        sums = column_sums(exact, reference.input_gradient(activation, grad, x), slack)
        largest = Near(raised(amax, exact).double(), torch.float32, reference.amax(finite(slack)).item())
        return [Satisfies(check_codes, 2), sums, largest]

    return Case(
        lambda grad, x, scale, amax: [*tw.fp8_cast_transpose_dact_dbias(grad, x, activation, scale, dtype, amax), amax],
        expect,
        [
            draw.tensor(shape, source, specials=nan),
            draw.tensor(shape, source, 3, nan),
            scalar(draw, 2 ** draw.random.uniform(-2, 8)),
            scalar(draw, 0.0, written=True),
        ],
    )


def transpose(draw):
    dtype = draw.pick("dtype", [torch.uint8, torch.float8_e4m3fn, torch.int16, torch.int32, *INPUTS])
    shape, passed = draw.shape(2 * BUDGET, ANY_RANK), draw.flag("passed", 0.3)
    x, other = draw.stored(draw.bits(shape, dtype)), draw.bits(transposed_shape(shape), dtype)

    def moved(tensor):
        return transposed(tensor.view(INTEGERS[dtype.itemsize])).view(dtype)

    def with_gradient(x, grad):
        out = tw.transpose(x.requires_grad_())
        return [out.detach(), *torch.autograd.grad(out, x, grad)]

    if passed:
        skipped, noop = noop_of(draw, passed)
        args = [x, noop, draw.stored(other, written=True)]
        return Case(tw.transpose, lambda x, _, out: [out if skipped else moved(x)], args)
    if dtype in INPUTS:
        return Case(with_gradient, lambda x, grad: [moved(x), moved(grad).view(shape)], [x, draw.stored(other)])
    return Case(tw.transpose, lambda x: [moved(x)], [x])


def fp8_amax(draw):
    x = draw.stored(draw.wide_values(draw.shape(BUDGET, ANY_RANK), draw.pick("source", INPUTS)))
    return Case(tw.fp8_amax, lambda x, amax: [raised(torch.zeros(()) if amax is None else amax, x)], [x, amax_of(draw)])


def rule_of(draw):
    return draw.pick("dtype", FORMATS), draw.pick("margin", [0, 0, 1, -3, 100, -100]), draw.flag("power_of_two")


def fp8_scale_from_amax(draw):
    amax, rule = draw.wide_values(draw.shape(2**13, ANY_RANK), torch.float32), rule_of(draw)
    return Case(
        lambda amax: tw.fp8_scale_from_amax(amax, *rule),
        lambda amax: [reference.scale_from_amax(amax, *rule)],
        [draw.stored(amax)],
    )


def fp8_update_scales(draw):
    rule, lists = rule_of(draw), [[], [], [], []]
    for _ in range(draw.pick("count", [1, 2, 4])):
        lead = draw.random.choice([[], [draw.size(9)], [draw.size(9)]])
        amax = draw.sprinkle(draw.values(lead, torch.float32).abs(), SPECIAL_VALUES)
        history = draw.values([*lead, max(draw.size(1100), 1)], torch.float32).abs()
        for tensors, values in zip(lists, [amax, history, draw.normal(lead), draw.normal(lead)], strict=True):
            tensors.append(draw.stored(values, written=True))
    inverses = draw.flag("scale_invs")

    def call(amaxes, histories, scales, scale_invs):
        tw.fp8_update_scales(amaxes, histories, scales, scale_invs if inverses else None, *rule)
        return [tensor for state in zip(amaxes, histories, scales, scale_invs, strict=True) for tensor in state]

    def expect(*lists):
        expected = []
        for amax, *rest in zip(*lists, strict=True):
            states = zip(*((t if amax.dim() else t[None]).tolist() for t in (amax, *rest)), strict=True)
            steps = [reference.updated(*state, *rule) for state in states]
            after = [torch.tensor([step[index] for step in steps]).view(t.shape) for index, t in enumerate(rest)]
            expected += [torch.zeros(amax.shape), *after[:2], after[2] if inverses else rest[2]]
        return expected

    return Case(call, expect, lists)


def blockwise(draw, both):
    x = draw.wide_values(draw.shape(BUDGET, MATRICES), draw.pick("source", INPUTS))
    options = draw.pick("dtype", FORMATS), draw.pick("block", BLOCKS), draw.flag("power_of_two")
    function = tw.fp8_quantize_blockwise_both if both else tw.fp8_quantize_blockwise
    return Case(
        lambda x: function(x, *options),
        lambda x: [t for view in [x, x.mT][: 1 + both] for t in reference.quantize_blockwise(view, *options)],
        [draw.stored(x)],
    )


def fp8_dequantize(draw):
    block, dtype = draw.pick("block", [None, *BLOCKS]), draw.pick("dtype", INPUTS)
    shape = draw.shape(BUDGET, MATRICES if block else ANY_RANK)
    counts = [1 if step < 0 else -(-size // step) for size, step in zip(shape[-2:], block or (), strict=False)]
    scales = draw.wide_values([*shape[:-2], *counts] if block else [], torch.float32)

    def expect(data, scales):
        return [reference.dequantize(data, reference.spread(scales, block, shape) if block else scales, dtype)]

    data = draw.stored(draw.bits(shape, draw.pick("source", FORMATS)))
    return Case(lambda data, scales: tw.fp8_dequantize(data, scales, dtype), expect, [data, draw.stored(scales)])


def quantize_per_tensor(draw):
    """A guessed scale is kept unless the amax would saturate by over 1/32, or leave 3 or 6 bits unused."""
    dtype, both, sums = draw.pick("dtype", FORMATS), draw.flag("transposed"), draw.flag("sums")
    values = draw.values(draw.shape(BUDGET, [2]), draw.pick("source", INPUTS), specials=SPECIAL_VALUES)
    x = draw.stored(values, distinct=True)
    amax = reference.amax(values.where(values.isfinite(), torch.nan)).view(())
    scale = reference.scale_from_amax(amax, dtype)
    wasteful = 1 / 9 if "e4m3" in str(dtype) else 1 / 65
    error = draw.pick("guess", [None, 1.02, 0.13, 0.13, 1.04, wasteful, 0.0, -1.0, torch.inf, torch.nan])
    guess = None if error is None else scalar(draw, (error * scale).item())
    if error in (1.02, 0.13) and 1e-30 < amax < 1e30:
        scale = error * scale
    elif error in (1.02, 0.13):
        guess = None

    def call(x, guess):
        return list(torch.ops.tilewright._fp8_quantize(x, dtype, guess, 0, both, sums))

    def expect(x, _):
        visible = x.where(x.isfinite(), torch.nan)
        data = reference.cast(visible, scale, dtype)
        totals = column_sums(visible.double(), visible) if sums else x.new_empty(0)
        return [data, transposed(data) if both else data.new_empty(0), totals, 1 / scale, amax]

    return Case(call, expect, [x, guess])


BUILDERS = {
    "_fp8_quantize": quantize_per_tensor,
    **{name: partial(casts, name=name) for name in ["fp8_cast", "fp8_cast_transpose", "fp8_multi_cast_transpose"]},
    "fp8_cast_transpose_dbias": fp8_cast_transpose_dbias,
    "fp8_cast_transpose_dact_dbias": fp8_cast_transpose_dact_dbias,
    "transpose": transpose,
    "fp8_amax": fp8_amax,
    "fp8_scale_from_amax": fp8_scale_from_amax,
    "fp8_update_scales": fp8_update_scales,
    "fp8_quantize_blockwise": partial(blockwise, both=False),
    "fp8_quantize_blockwise_both": partial(blockwise, both=True),
    "fp8_dequantize": fp8_dequantize,
}
