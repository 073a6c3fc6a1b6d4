"""The derivatives of the RMS norm and of SwiGLU: by their kernels, or by formulas if they must be transformed again."""

import torch
from torch import Tensor

from .library import call, register_without_gradient
from .transforms import in_function_transform

_norm_backward = torch.ops.tilewright._rms_norm_backward.default
_swiglu_backward = torch.ops.tilewright._swiglu_backward.default


def _kernels_suffice() -> bool:
    return not (torch.is_grad_enabled() or in_function_transform())


def _through_unit(change: Tensor, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised rows, and `change` times their Jacobian, which is symmetric."""
    factor = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * factor
    return unit, (change - unit * (change * unit).mean(-1, keepdim=True)) * factor


def norm_tangent(x: Tensor, weight: Tensor, eps: float, of_x: Tensor | None, of_weight: Tensor | None) -> Tensor:
    unit, of_unit = _through_unit(torch.zeros_like(x) if of_x is None else of_x, x, eps)
    return (of_unit * weight + (0 if of_weight is None else unit * of_weight)).to(x.dtype)


def norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, of_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """That of the weight is float32, which autograd rounds."""
    if _kernels_suffice():
        grad_x, grad_weight = call(_norm_backward, grad, x, weight.float(), eps, of_weight)
        return grad_x, grad_weight if of_weight else None
    unit, grad_x = _through_unit(grad * weight.float(), x, eps)
    return grad_x.to(x.dtype), (grad * unit).sum_to_size(weight.shape) if of_weight else None


def swiglu_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if _kernels_suffice():
        return call(_swiglu_backward, grad, gate, up)
    sigmoid = gate.float().sigmoid()
    gated = grad * sigmoid
    return gated * up * (1 + gate * (1 - sigmoid)), gated * gate


def swiglu_tangent(gate: Tensor, up: Tensor, of_gate: Tensor | None, of_up: Tensor | None) -> Tensor:
    slopes = swiglu_gradients(gate.new_ones(()), gate, up)
    terms = (slope * change for slope, change in zip(slopes, (of_gate, of_up), strict=True) if change is not None)
    return sum(terms, torch.zeros_like(gate)).to(gate.dtype)


def _norm_backward_fake(grad: Tensor, x: Tensor, weight: Tensor, eps: float, of_weight: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape[0] if of_weight else 0)


register_without_gradient(_norm_backward, _norm_backward_fake)
register_without_gradient(_swiglu_backward, lambda grad, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape)))
