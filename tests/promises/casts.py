"""The FP8 and MXFP8 casts."""

import torch
from torch import Tensor

import tilewright as tw
from tests.fp8.reference import E5M2, random_values, scalar

from .family import Family


class Fp8Casts(torch.nn.Module):
    def forward(self, x: Tensor, history: Tensor) -> list[Tensor]:
        history, amaxes = history.clone(), [x.new_zeros([1], dtype=torch.float32) for _ in range(3)]
        scale = tw.fp8_scale_from_amax(tw.fp8_amax(x), margin=1)
        data, noop = tw.fp8_cast(x, scale, amax=amaxes[0]), torch.zeros_like(scale)
        results = [data, tw.transpose(data), tw.fp8_dequantize(data, scale), tw.fp8_amax(x, amaxes[1])]
        results += list(tw.fp8_cast_transpose(x, scale, amax=amaxes[1]))
        results += list(tw.fp8_cast_transpose(x, scale, noop=noop, out=data.clone(), out_t=results[1].clone()))
        results += [tw.fp8_cast(x, scale, out=torch.empty_like(data)), tw.transpose(data, noop, results[1].clone())]
        results += [tw.fp8_cast(x, scale)]
        results += list(tw.fp8_cast_transpose_dbias(x, scale))
        results += list(tw.fp8_cast_transpose_dact_dbias(x, x, "gelu", scale))
        outs, outs_t = tw.fp8_multi_cast_transpose([x, x[1:]], [scale, scale], amaxes=amaxes[1:])
        results += outs + outs_t
        results += list(tw.fp8_quantize_blockwise(x)) + list(tw.fp8_quantize_blockwise(x, block=(1, -1)))
        results += list(tw.fp8_quantize_blockwise_both(x, block=(1, -1), power_of_two=True))
        results += list(tw.fp8_quantize_blockwise_both(x, block=(128, 128)))
        delayed = scale.clone()
        tw.fp8_update_scales(amaxes[:1], [history], [delayed])
        return results + amaxes + [history, delayed]


def fp8_arguments(device, rows, cols):
    return random_values([rows, cols], torch.bfloat16, device), torch.rand(4, device=device)


def fp8_calls(device):
    x, scale, amax = torch.randn(2, 130, 144, device=device), scalar(2, device), scalar(0, device)
    data, data_t = tw.fp8_cast_transpose(x, scale, E5M2)
    yield "fp8_cast", (x, scale, E5M2, amax)
    yield "fp8_cast_transpose", (x, scale)
    yield "fp8_cast_transpose_dbias", (x, scale, None, amax)
    yield "fp8_cast_transpose_dact_dbias", (x, x, "silu", scale, E5M2)
    yield "fp8_multi_cast_transpose", ([x, x[0]], [scale, scale])
    yield "fp8_quantize_blockwise", (x,)
    yield "fp8_quantize_blockwise_both", (x, E5M2, [128, 128], True)
    yield "fp8_amax", (x,)
    yield "fp8_amax_out", (x, amax)
    yield "fp8_scale_from_amax", (x.mT,)
    yield "fp8_update_scales", ([amax], [torch.ones(3, device=device)], [scale.clone()])
    yield "transpose", (x.clone().requires_grad_(),)
    yield "transpose_out", (x, None, x.new_empty(144, 260))
    yield "fp8_cast_out", (x, scale, E5M2, amax, None, data)
    yield "fp8_cast_transpose_out", (x, scale, E5M2, None, None, data, data_t)
    yield "fp8_multi_cast_transpose_out", ([x], [scale], E5M2, [amax], None, [data], [data_t])
    yield "fp8_dequantize", (data, scale)


FP8 = Family(
    Fp8Casts,
    fp8_arguments,
    small=[(300, 272), (513, 400)],
    busy=[(300, 272), (1481, 677)],
    modest=(1481, 677),
    opcheck=fp8_calls,
)


class Mxfp8Casts(torch.nn.Module):
    def forward(self, grad: Tensor, x: Tensor) -> list[Tensor]:
        data, scales = tw.mxfp8_quantize(x, dim=-2, rounding="floor", swizzle=True)
        results = [data, scales, tw.mxfp8_dequantize(data, scales, dim=-2, swizzle=True)]
        results += list(tw.mxfp8_quantize(x)) + list(tw.mxfp8_quantize_both(x))
        results += list(tw.mxfp8_quantize_dbias(grad)) + list(tw.mxfp8_quantize_both_dbias(grad, swizzle=True))
        results += list(tw.mxfp8_quantize_gated(x, "silu")) + list(tw.mxfp8_quantize_both_gated(x, "gelu"))
        results += list(tw.mxfp8_quantize_gated_backward(grad, x, "gelu_tanh"))
        results += list(tw.mxfp8_quantize_both_gated_backward(grad, x, "silu"))
        return results


def mxfp8_arguments(device, rows, cols):
    return tuple(random_values([rows, width], torch.bfloat16, device) for width in (cols, 2 * cols))


def mxfp8_calls(device):
    grad, x = torch.randn(2, 130, 72, device=device), torch.randn(2, 130, 144, device=device)
    for args in [(x,), (x[0, 0],), (x, E5M2, -2), (x, None, -2, "floor", True)]:
        yield "mxfp8_quantize", args
    yield "mxfp8_quantize_both", (x.mT, None, "ceil", True)
    yield "mxfp8_quantize_dbias", (grad,)
    yield "mxfp8_quantize_both_dbias", (grad, E5M2)
    yield "mxfp8_quantize_gated", (x, "silu", None, "ceil", True)
    yield "mxfp8_quantize_both_gated", (x, "gelu")
    yield "mxfp8_quantize_gated_backward", (grad, x, "silu")
    yield "mxfp8_quantize_both_gated_backward", (grad, x, "silu", E5M2)
    yield "mxfp8_dequantize", tw.mxfp8_quantize(x)


MXFP8 = Family(
    Mxfp8Casts,
    mxfp8_arguments,
    small=[(300, 288), (513, 401)],
    busy=[(300, 288), (1481, 672)],
    modest=(1481, 677),
    opcheck=mxfp8_calls,
    change=lambda grad, x: x.normal_(),
)
