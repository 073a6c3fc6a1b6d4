"""Loads libtilewright.so, and supplies what the stable ABI leaves to Python."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from .invariance import compile_for_the_switch

LIBRARY_PATH = Path(__file__).parents[1] / "libtilewright.so"
torch.ops.load_library(str(LIBRARY_PATH))

# Looked up once, since every eager call passes them.
_is_transforming, _is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad
_is_any_autocast_enabled, _BelowAutograd = torch._C._is_any_autocast_enabled, torch._C._AutoDispatchBelowAutograd

_registrations = torch.library.Library("tilewright", "IMPL")
_recorders: dict[OpOverload, Callable[..., Any]] = {}


def tf32_allowed() -> bool:
    """Reads torch.backends.cuda.matmul.fp32_precision, whose own way here takes a sixth of a whole call."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_exporting() -> bool:
    """torch 2.11's compiler takes torch.compiler.is_exporting for true whenever it traces a call of it."""
    return torch.compiler.is_exporting()


# What torch.compiler.assume_constant_result does, without the seconds that it takes to import the compiler.
tf32_allowed._dynamo_marked_constant = is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def below_autograd(op: OpOverload, *args: Any) -> Any:
    with _BelowAutograd():
        return op._op(*args)


def refuse_tangents(name: str, *args: Any) -> None:
    """torch would drop them silently."""
    if forward_ad._current_level < 0:
        return
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"{name} has no forward-mode derivative; use reverse mode")


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on it goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def in_function_transform() -> bool:
    """Whether `torch.func` or forward mode is at work. The operators serve neither."""
    return _is_transforming() or forward_ad._current_level >= 0


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, message: str, *sources: Tensor) -> Tensor:
        ctx.message = message
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(ctx.message)


def final_gradients(
    gradients: Sequence[Tensor | None], message: str, grad: Tensor, marker: Tensor
) -> tuple[Tensor | None, ...]:
    """Under `create_graph`, makes differentiating the gradients raise `message`.

    `once_differentiable` gives zeros where the second pass finds no way from a gradient to an input. So `marker` is a
    result that the function has saved, which leads to all its inputs and keeps none of them alive.
    """
    if not _is_grad_enabled():
        return tuple(gradients)
    return tuple(None if each is None else _NoSecondDerivative.apply(each, message, grad, marker) for each in gradients)


def call(op: OpOverload, *args: Any) -> Any:
    """Calls `op` with all its arguments.

    A trip from the dispatcher back into Python costs more than the rest of a call. So when nothing needs to see
    the call first, autograd is done here, or skipped if no gradient is wanted.
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(op.name(), args)
    if torch.compiler.is_compiling():
        compile_for_the_switch()
        return op(*args)
    if _is_transforming() or _is_tracing():
        return op(*args)
    if not (_is_grad_enabled() and _any_requires_grad(*args)):
        with _BelowAutograd():  # below_autograd, without the cost of another call
            return op._op(*args)
    record = _recorders.get(op)
    if record is None or _is_any_autocast_enabled():
        return op(*args)
    return record(*args)


def register_function(
    op: OpOverload, function: type[torch.autograd.Function], adapt: Callable[..., Any] | None = None
) -> None:
    """Makes `function`, whose forward calls `op` below autograd, the gradient of that operator.

    torch.library.register_autograd does the same, at several times the host time. `adapt(apply, *args)` serves a
    function whose arguments or results are not the operator's, as where lists' tensors must be passed one by one.
    """
    # Function.apply is this, after preparing for functorch, which `call` has ruled out.
    direct, apply = super(torch.autograd.Function, function).apply, function.apply  # type: ignore[misc]
    if adapt:
        direct, apply = partial(adapt, direct), partial(adapt, apply)
    _recorders[op] = direct
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def kernel(*args: Any) -> Any:
        if _is_grad_enabled() and _any_requires_grad(*args):
            return apply(*args, *defaults[len(args) :])
        return below_autograd(op, *args)

    _registrations.impl(op, kernel, "Autograd")


def register_as_first_result(op: OpOverload, full: OpOverload) -> None:
    """Gives `op`, which returns the first result of `full`, that operator's gradient, autocast and fake kernel."""

    def kernel(*args: Any) -> Any:
        return full(*args)[0]

    torch.library.register_fake(op, kernel)
    _registrations.impl(op, kernel, "Autograd")
    follow_autocast(op)


def register_without_gradient(op: OpOverload, fake: Callable[..., Any]) -> None:
    """Registers the fake kernel of an operator whose results never require a gradient."""
    torch.library.register_fake(op, fake)
    _registrations.impl(op, torch.library.fallthrough_kernel, "Autograd")


def register_for_inference(op: OpOverload, fake: Callable[..., Any]) -> None:
    """Registers the fake kernel of an operator whose gradient is not built, and makes wanting one an error."""
    name = op._schema.name.partition("::")[2]

    def kernel(*args: Any) -> Any:
        refuse_tangents(name, args)
        if _is_grad_enabled() and _any_requires_grad(*args):
            raise RuntimeError(f"{name} has no gradient, got an input that requires one: call it under torch.no_grad()")
        return below_autograd(op, *args)

    torch.library.register_fake(op, fake)
    _registrations.impl(op, kernel, "Autograd")


def call_writing(op: OpOverload, written: Sequence[Tensor | list[Tensor] | None], *args: Any) -> Any:
    """Calls an operator without a gradient, and tells autograd which tensors it wrote: the stable ABI cannot.

    Inductor fails on an operator with one result that is given nothing to write, so a compiled call needs a tensor.
    """
    if torch.compiler.is_compiling():
        return op(*args)
    result = op._op(*args)
    for tensors in written:
        if tensors is not None:
            torch.autograd.graph.increment_version(tensors)
    return result


def spare(tensors: list[Tensor] | None) -> list[Tensor] | None:
    """`list(tensors)`, or None. A scripted call passes copies, since the stable ABI moves the tensors out of a list."""
    return None if tensors is None else list(tensors)


def fence(tensors: list[Tensor]) -> None:
    """Goes before and after a scripted call that writes to lists, since TorchScript does not see such writes.

    It takes this for a write to any tensor that is in any list, so it neither moves nor reuses a read across it.
    """
    for tensor in tensors[:1]:
        tensor.requires_grad_(tensor.requires_grad)


def _autocast_kernel(op: OpOverload, device_type: str, key: torch._C.DispatchKey, keep: str) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]

    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        eligible = (
            isinstance(value, Tensor)
            and value.is_floating_point()
            and value.dtype != torch.float64
            and value.device.type == device_type
        )
        return value.to(torch.get_autocast_dtype(device_type)) if eligible else value

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return op(*(value if name == keep else cast(value) for name, value in zip(names, args, strict=False)))

    return kernel


def follow_autocast(op: OpOverload, keep: str = "") -> None:
    """Runs `op` in the user's autocast dtype, as torch.mm is. torch.library.register_autocast fixes one dtype.

    The argument named `keep` is not cast.
    """
    keys = torch._C.DispatchKey
    for device_type, key in (("cpu", keys.AutocastCPU), ("cuda", keys.AutocastCUDA)):
        _registrations.impl(op, _autocast_kernel(op, device_type, key, keep), key.name)
