"""FP8 casts with one scale per tensor, and the plain transpose."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_scripting

from .library import below_autograd, call, call_writing, fence, register_function, register_without_gradient, spare
from .transforms import Tangents, product_tangent

_ops = torch.ops.tilewright
_cast, _cast_out = _ops.fp8_cast.default, _ops.fp8_cast_out.default
_cast_transpose, _cast_transpose_out = _ops.fp8_cast_transpose.default, _ops.fp8_cast_transpose_out.default
_dbias, _dact_dbias = _ops.fp8_cast_transpose_dbias.default, _ops.fp8_cast_transpose_dact_dbias.default
_multi, _multi_out = _ops.fp8_multi_cast_transpose.default, _ops.fp8_multi_cast_transpose_out.default
_quantize = _ops._fp8_quantize.default
_transpose, _transpose_out = _ops.transpose.default, _ops.transpose_out.default


def _refuse_noop(op: str, outputs: str) -> None:
    raise RuntimeError(f"{op}: noop needs {outputs}, to hold the result of an earlier call, got None")


def _new_transposed(x: Tensor, dtype: torch.dtype) -> Tensor:
    rows = 1
    for size in x.shape[:-1]:
        rows *= size
    return x.new_empty([x.shape[-1] if x.dim() > 0 else 1, rows], dtype=dtype)


def fp8_cast(
    x: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    amax: Tensor | None = None,
    noop: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rounds ``float32(x) * scale`` to FP8: to nearest even, saturating, and keeping NaN.

    ``scale``, ``amax`` and ``noop`` hold one float32 each, on the device of ``x``; the host never reads them.

    Args:
        x: Any shape, in bfloat16, float16 or float32.
        dtype: ``torch.float8_e4m3fn``, ``torch.float8_e5m2`` or their ``fnuz`` forms.
        amax: Becomes the larger of itself and the largest magnitude in ``x``. NaN is left out.
        noop: If it holds 1, nothing is written, not even ``amax``. Needs ``out``.
        out: Where to write the result.

    Example:
        >>> amax = torch.zeros(1)
        >>> fp8_cast(torch.tensor([17.0, 19.0, -1e6]), torch.ones(1), amax=amax).tolist(), amax.item()
        ([16.0, 20.0, -448.0], 1000000.0)
    """
    if out is None:
        if noop is not None:
            _refuse_noop("fp8_cast", "out")
        if is_scripting():
            return torch.ops.tilewright.fp8_cast(x, scale, dtype, amax)
        if amax is None and is_compiling():  # see call_writing
            amax = x.new_zeros(1, dtype=torch.float32)
        return call_writing(_cast, [amax], x, scale, dtype, amax)
    if is_scripting():
        torch.ops.tilewright.fp8_cast_out(x, scale, dtype, amax, noop, out)
    else:
        call_writing(_cast_out, [amax, out], x, scale, dtype, amax, noop, out)
    return out


def fp8_cast_transpose(
    x: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    amax: Tensor | None = None,
    noop: Tensor | None = None,
    out: Tensor | None = None,
    out_t: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`fp8_cast` of ``[..., C]``, and its contiguous transpose ``[C, R]``, in one pass.

    ``noop`` needs both ``out`` and ``out_t``.

    Example:
        >>> [data.tolist() for data in fp8_cast_transpose(torch.tensor([[1.0, 2.0]]), torch.tensor(4.0))]
        [[[4.0, 8.0]], [[4.0], [8.0]]]
    """
    if noop is not None and (out is None or out_t is None):
        _refuse_noop("fp8_cast_transpose", "out and out_t")
    if out is None and out_t is None:
        if is_scripting():
            return torch.ops.tilewright.fp8_cast_transpose(x, scale, dtype, amax)
        return call_writing(_cast_transpose, [amax], x, scale, dtype, amax)
    data = x.new_empty(x.shape, dtype=dtype) if out is None else out
    data_t = _new_transposed(x, dtype) if out_t is None else out_t
    if is_scripting():
        torch.ops.tilewright.fp8_cast_transpose_out(x, scale, dtype, amax, noop, data, data_t)
    else:
        call_writing(_cast_transpose_out, [amax, out, out_t], x, scale, dtype, amax, noop, data, data_t)
    return data, data_t


def fp8_cast_transpose_dbias(
    grad: Tensor, scale: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, amax: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`fp8_cast_transpose`, and the bias gradient: the sums ``[C]`` of the unscaled columns, in their dtype.

    Example:
        >>> fp8_cast_transpose_dbias(torch.tensor([[1.0, 2.0], [10.0, 20.0]]), torch.ones(1))[2].tolist()
        [11.0, 22.0]
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_cast_transpose_dbias(grad, scale, dtype, amax)
    return call_writing(_dbias, [amax], grad, scale, dtype, amax)


def fp8_cast_transpose_dact_dbias(
    grad: Tensor,
    x: Tensor,
    activation: str,
    scale: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    amax: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`fp8_cast_transpose_dbias` of the gradient of an activation's input, which stays in float32 meanwhile.

    Args:
        grad: The gradient of the activation's output.
        x: The activation's input, with the shape and dtype of ``grad``.
        activation: ``"relu"``, ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.

    Example:
        >>> x = torch.tensor([[-1.0, 1.0]])
        >>> fp8_cast_transpose_dact_dbias(torch.ones(1, 2), x, "relu", torch.ones(1))[0].tolist()
        [[0.0, 1.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_cast_transpose_dact_dbias(grad, x, activation, scale, dtype, amax)
    return call_writing(_dact_dbias, [amax], grad, x, activation, scale, dtype, amax)


def fp8_multi_cast_transpose(
    xs: list[Tensor],
    scales: list[Tensor],
    dtype: torch.dtype = torch.float8_e4m3fn,
    amaxes: list[Tensor] | None = None,
    noop: Tensor | None = None,
    outs: list[Tensor] | None = None,
    outs_t: list[Tensor] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """:func:`fp8_cast_transpose` of tensors of any shapes and one dtype, with one launch for every 224.

    Example:
        >>> _, outs_t = fp8_multi_cast_transpose([torch.ones(1, 2), torch.ones(3, 4)], [torch.ones(1)] * 2)
        >>> [list(data.shape) for data in outs_t]
        [[2, 1], [4, 3]]
    """
    if noop is not None and (outs is None or outs_t is None):
        _refuse_noop("fp8_multi_cast_transpose", "outs and outs_t")
    if amaxes is None and outs is None and outs_t is None:
        if is_scripting():
            return torch.ops.tilewright.fp8_multi_cast_transpose(list(xs), list(scales), dtype)
        return call(_multi, list(xs), list(scales), dtype)
    data = [x.new_empty(x.shape, dtype=dtype) for x in xs] if outs is None else outs
    data_t = [_new_transposed(x, dtype) for x in xs] if outs_t is None else outs_t
    if is_scripting():
        fence(data)
        torch.ops.tilewright.fp8_multi_cast_transpose_out(
            list(xs), list(scales), dtype, spare(amaxes), noop, list(data), list(data_t)
        )
        fence(data)
    else:
        call_writing(_multi_out, [amaxes, outs, outs_t], xs, scales, dtype, amaxes, noop, data, data_t)
    return data, data_t


def transpose(x: Tensor, noop: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The contiguous transpose ``[C, R]`` of ``[..., C]``, for any dtype of 1, 2 or 4 bytes.

    ``noop`` and ``out`` are as for :func:`fp8_cast`. Without ``out`` the result has a gradient.

    Example:
        >>> transpose(torch.tensor([[1, 2, 3]], dtype=torch.int8)).tolist()
        [[1], [2], [3]]
    """
    if out is None:
        if noop is not None:
            _refuse_noop("transpose", "out")
        if is_scripting():
            return torch.ops.tilewright.transpose(x)
        return call(_transpose, x)
    if is_scripting():
        torch.ops.tilewright.transpose_out(x, noop, out)
    else:
        call_writing(_transpose_out, [out], x, noop, out)
    return out


def _cast_fake(x: Tensor, scale: Tensor, dtype: torch.dtype | None = None, amax: Tensor | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype or torch.float8_e4m3fn)


def _cast_transpose_fake(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    data = _cast_fake(x, *args)
    return data, _new_transposed(x, data.dtype)


def _dbias_fake(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    data, data_t = _cast_transpose_fake(grad, *args)
    return data, data_t, grad.new_empty(data_t.shape[0])


def _multi_fake(
    xs: list[Tensor], scales: list[Tensor], dtype: torch.dtype | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    pairs = [_cast_transpose_fake(x, None, dtype) for x in xs]
    return [data for data, _ in pairs], [data_t for _, data_t in pairs]


def _quantize_fake(
    x: Tensor, dtype: torch.dtype, guess: Tensor | None, margin: int, transposed: bool, with_sums: bool
) -> tuple[Tensor, ...]:
    data, data_t, sums = _dbias_fake(x, None, dtype)
    scalars = (x.new_empty((), dtype=torch.float32) for _ in range(2))
    return data, data_t if transposed else data.new_empty(0), sums if with_sums else x.new_empty(0), *scalars


register_without_gradient(_quantize, _quantize_fake)
register_without_gradient(_cast, _cast_fake)
register_without_gradient(_cast_transpose, _cast_transpose_fake)
register_without_gradient(_dbias, _dbias_fake)
register_without_gradient(_dact_dbias, lambda grad, x, activation, *args: _dbias_fake(grad, *args))
register_without_gradient(_multi, _multi_fake)
for _op in (_cast_out, _cast_transpose_out, _multi_out, _transpose_out):
    register_without_gradient(_op, lambda *args: None)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return below_autograd(_transpose, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return transpose(grad).view(ctx.shape)

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_transpose, primals, tangents, factors=(0,))


torch.library.register_fake(_transpose, lambda x: _new_transposed(x, x.dtype))
register_function(_transpose, _Transpose)
