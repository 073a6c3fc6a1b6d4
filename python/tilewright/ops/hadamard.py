"""The Walsh-Hadamard transform of rows, alone or fused behind an RMS norm or SwiGLU."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .hadamard_gradients import norm_gradients, norm_tangent, swiglu_gradients, swiglu_tangent
from .library import below_autograd, call, register_function
from .transforms import Tangents, product_tangent

BLOCKS = tuple(2**power for power in range(5, 14))

_hadamard = torch.ops.tilewright.hadamard.default
_rms_norm = torch.ops.tilewright.rms_norm.default
_rms_norm_hadamard = torch.ops.tilewright.rms_norm_hadamard.default
_add_rms_norm_hadamard = torch.ops.tilewright.add_rms_norm_hadamard.default
_swiglu = torch.ops.tilewright.swiglu.default
_swiglu_hadamard = torch.ops.tilewright.swiglu_hadamard.default


def hadamard(x: Tensor, block: int = 1024, signs: Tensor | None = None, inverse: bool = False) -> Tensor:
    """Multiplies each run of ``block`` values by ``H[i][j] = (-1)**popcount(i & j) / sqrt(block)``.

    Args:
        x: ``[..., width]``, in bfloat16, float16 or float32.
        block: A power of two from 32 to 8192 that divides the width.
        signs: ``[width]``, each +1 or -1, in any real dtype. Other values raise on the CPU; on a GPU they give NaN.
        inverse: Gives ``signs * H(x)``, which undoes ``H(signs * x)``.

    Example:
        >>> hadamard(torch.ones(64), block=64)[:3].tolist()
        [8.0, 0.0, 0.0]
    """
    if is_scripting():
        return torch.ops.tilewright.hadamard(x, block, signs, inverse)
    return call(_hadamard, x, block, signs, inverse)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """``x * rsqrt(mean(x**2) + eps) * weight`` over the last dimension, in float32 and rounded once to ``x``'s dtype.

    Args:
        x: ``[..., width]``, in bfloat16, float16 or float32, up to 32768 wide.
        weight: ``[width]``, in any of those dtypes.

    Example:
        >>> rms_norm(torch.tensor([2.0, -2.0]), torch.tensor([1.0, 3.0]), eps=0.0).tolist()
        [1.0, -3.0]
    """
    if is_scripting():
        return torch.ops.tilewright.rms_norm(x, weight, eps)
    return call(_rms_norm, x, weight, eps)


def rms_norm_hadamard(
    x: Tensor, weight: Tensor, eps: float = 1e-6, block: int = 1024, signs: Tensor | None = None
) -> Tensor:
    """The bits of ``hadamard(rms_norm(x, weight, eps), block, signs)``, in one kernel.

    Example:
        >>> rms_norm_hadamard(torch.full([64], 4.0), torch.ones(64), eps=0.0, block=64)[:3].tolist()
        [8.0, 0.0, 0.0]
    """
    if is_scripting():
        return torch.ops.tilewright.rms_norm_hadamard(x, weight, eps, block, signs)
    return call(_rms_norm_hadamard, x, weight, eps, block, signs)


def add_rms_norm_hadamard(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, block: int = 1024, signs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """:func:`rms_norm_hadamard` of ``x + residual``, and that sum, in one kernel. Both have one shape and dtype.

    Example:
        >>> out, total = add_rms_norm_hadamard(torch.ones(64), torch.ones(64), torch.ones(64), eps=0.0, block=64)
        >>> out[:2].tolist(), total[:2].tolist()
        ([8.0, 0.0], [2.0, 2.0])
    """
    if is_scripting():
        return torch.ops.tilewright.add_rms_norm_hadamard(x, residual, weight, eps, block, signs)
    return call(_add_rms_norm_hadamard, x, residual, weight, eps, block, signs)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``silu(gate) * up``, in float32 and rounded once. Both have one shape and dtype, and may be halves of a tensor.

    Example:
        >>> swiglu(torch.tensor([0.0, 32.0]), torch.tensor([5.0, 2.0])).tolist()
        [0.0, 64.0]
    """
    if is_scripting():
        return torch.ops.tilewright.swiglu(gate, up)
    return call(_swiglu, gate, up)


def swiglu_hadamard(gate: Tensor, up: Tensor, block: int = 1024, signs: Tensor | None = None) -> Tensor:
    """The bits of ``hadamard(swiglu(gate, up), block, signs)``, in one kernel.

    Example:
        >>> swiglu_hadamard(torch.full([64], 32.0), torch.ones(64), block=64)[:3].tolist()
        [256.0, 0.0, 0.0]
    """
    if is_scripting():
        return torch.ops.tilewright.swiglu_hadamard(gate, up, block, signs)
    return call(_swiglu_hadamard, gate, up, block, signs)


def _like_first(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.new_empty(x.shape)


class Hadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: int, signs: Tensor | None, inverse: bool) -> Tensor:
        ctx.save_for_backward(signs)
        ctx.block, ctx.inverse = block, inverse
        return below_autograd(_hadamard, x, block, signs, inverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (signs,) = ctx.saved_tensors
        return hadamard(grad, ctx.block, signs, not ctx.inverse), None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_hadamard, primals, tangents, factors=(0,))


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return below_autograd(_rms_norm, x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *norm_gradients(grad, x, weight, ctx.eps, ctx.needs_input_grad[1]), None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return norm_tangent(*primals, *tangents[:2])


class RmsNormHadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, block: int, signs: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, signs)
        ctx.eps, ctx.block = eps, block
        return below_autograd(_rms_norm_hadamard, x, weight, eps, block, signs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, signs = ctx.saved_tensors
        grad = hadamard(grad, ctx.block, signs, inverse=True)
        return *norm_gradients(grad, x, weight, ctx.eps, ctx.needs_input_grad[1]), None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return hadamard(norm_tangent(*primals[:3], *tangents[:2]), *primals[3:])


class AddRmsNormHadamard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, block: int, signs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, total = below_autograd(_add_rms_norm_hadamard, x, residual, weight, eps, block, signs)
        ctx.save_for_backward(total, weight, signs)
        ctx.eps, ctx.block = eps, block
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight, signs = ctx.saved_tensors
        grad = hadamard(grad, ctx.block, signs, inverse=True)
        through_norm, grad_weight = norm_gradients(grad, total, weight, ctx.eps, ctx.needs_input_grad[2])
        grad_x = through_norm + grad_total
        return grad_x, grad_x, grad_weight, None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> tuple[Tensor, Tensor]:
        x, residual, weight, eps, block, signs = primals
        of_total = sum((each for each in tangents[:2] if each is not None), torch.zeros_like(x))
        return hadamard(norm_tangent(x + residual, weight, eps, of_total, tangents[2]), block, signs), of_total


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return below_autograd(_swiglu, gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return swiglu_gradients(grad, *ctx.saved_tensors)

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return swiglu_tangent(*primals, *tangents)


class SwigluHadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, block: int, signs: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, signs)
        ctx.block = block
        return below_autograd(_swiglu_hadamard, gate, up, block, signs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, signs = ctx.saved_tensors
        return *swiglu_gradients(hadamard(grad, ctx.block, signs, inverse=True), gate, up), None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return hadamard(swiglu_tangent(*primals[:2], *tangents[:2]), *primals[2:])


for _op, _function in [
    (_hadamard, Hadamard),
    (_rms_norm, RmsNorm),
    (_rms_norm_hadamard, RmsNormHadamard),
    (_swiglu, Swiglu),
    (_swiglu_hadamard, SwigluHadamard),
]:
    torch.library.register_fake(_op, _like_first)
    register_function(_op, _function)
torch.library.register_fake(_add_rms_norm_hadamard, lambda x, *args, **kwargs: (_like_first(x), _like_first(x)))
register_function(_add_rms_norm_hadamard, AddRmsNormHadamard)
