"""The gradients of the RMS norm and of SwiGLU: by their kernels, or by formulas if they must be differentiable too."""

import torch
from torch import Tensor

from .library import register_without_gradient

_norm_backward = torch.ops.tilewright._rms_norm_backward.default
_swiglu_backward = torch.ops.tilewright._swiglu_backward.default


def norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, of_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """That of the weight is float32, which autograd rounds."""
    if not torch.is_grad_enabled():
        grad_x, grad_weight = _norm_backward(grad, x, weight.float(), eps, of_weight)
        return grad_x, grad_weight if of_weight else None
    factor = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, weighted = x * factor, grad * weight.float()
    grad_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * factor
    return grad_x.to(x.dtype), (grad * unit).sum_to_size(weight.shape) if of_weight else None


def swiglu_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if not torch.is_grad_enabled():
        return _swiglu_backward(grad, gate, up)
    sigmoid = gate.float().sigmoid()
    gated = grad * sigmoid
    return gated * up * (1 + gate * (1 - sigmoid)), gated * gate


def _norm_backward_fake(grad: Tensor, x: Tensor, weight: Tensor, eps: float, of_weight: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape[0] if of_weight else 0)


register_without_gradient(_norm_backward, _norm_backward_fake)
register_without_gradient(_swiglu_backward, lambda grad, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape)))
