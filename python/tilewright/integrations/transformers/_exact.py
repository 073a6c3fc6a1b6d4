"""Functions whose last bit would depend on who computes them: Inductor or torch, a vector unit or its scalar tail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "cos": torch.cos,
    "sin": torch.sin,
    "sigmoid": torch.sigmoid,
    "softmax": partial(torch.softmax, dim=-1),
}


def _evaluate(x: Tensor, name: str) -> Tensor:
    return _FUNCTIONS[name](x.double() if x.is_cpu else x).to(x.dtype).contiguous()


_opaque = torch.library.custom_op("tilewright_transformers::as_in_eager_code", _evaluate, mutates_args=())
_opaque.register_fake(lambda x, name: x.new_empty(x.shape))


def _keep(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.name = inputs[1]
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    x, out = ctx.saved_tensors
    if ctx.name == "softmax":
        return out * (grad - (out * grad).sum(-1, keepdim=True)), None
    return grad * {"cos": lambda: -x.sin(), "sin": x.cos, "sigmoid": lambda: out * (1 - out)}[ctx.name](), None


_opaque.register_autograd(_backward, setup_context=_keep)


def exactly(name: str, x: Tensor) -> Tensor:
    return _opaque(x, name) if torch.compiler.is_compiling() else _evaluate(x, name)
