"""Loads libtilewright.so, calls its operators, and registers what the stable ABI leaves to Python."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..libtilewright import add_observer, configure, record_with, run_directly, run_kernel
from . import torch_private as private
from .invariance import compile_for_the_switch
from .sharding import is_sharded, run_on_shards
from .torch_private import OpOverload, is_any_autocast_enabled
from .transforms import (
    has_tangents,
    in_function_transform,
    public_name,
    refuse_derivatives,
    refuse_tangents,
    transformable,
)

LIBRARY_PATH = Path(__file__).parents[1] / "libtilewright.so"
torch.ops.load_library(str(LIBRARY_PATH))

_has_torch_function_mode = partial(torch.overrides.has_torch_function_unary, None)
_OBSERVERS = (private.is_transforming, private.in_forward_mode, private.dispatch_mode_count, private.is_profiling)
configure(torch, (*_OBSERVERS, _has_torch_function_mode, private.is_tracing))

registrations = torch.library.Library("tilewright", "FRAGMENT")
vmap_kernels: dict[OpOverload, Callable[..., Any]] = {}
# What a call becomes when an argument requires a gradient.
_recorders: dict[OpOverload, Callable[..., Any]] = {}
_appliers: dict[OpOverload, Callable[..., Any]] = {}  # the same, for tensors that may be left over from a transform
_without_gradient: set[OpOverload] = set()
_following_autocast: set[OpOverload] = set()


@private.constant_when_compiled
def _is_tf32_on() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def tf32_allowed(given: bool | None, operand: Tensor | None) -> bool:
    """Reading torch's switch takes a tenth of a whole call, so only float32 does."""
    return getattr(operand, "dtype", None) is torch.float32 and _is_tf32_on() if given is None else given


@private.constant_when_compiled
def is_exporting() -> bool:
    """torch 2.11's compiler takes torch.compiler.is_exporting for true whenever it traces a call of it."""
    return torch.compiler.is_exporting()


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on it goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _wants_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and private.any_requires_grad(*args)


def _dispatch(op: OpOverload, args: tuple[Any, ...]) -> Any:
    if is_compiling():
        compile_for_the_switch()
    elif is_sharded(op, args):  # in inference mode there is no Autograd kernel to see it
        return run_on_shards(op, args)
    elif in_function_transform():
        if op in _without_gradient:
            refuse_derivatives(public_name(op), args)
    elif not private.is_tracing():  # spares a trip from the dispatcher back into Python
        if not _wants_gradient(args):
            return private.dispatch_below_autograd(op, args)
        if op in _appliers and not (op in _following_autocast and is_any_autocast_enabled()):
            return _appliers[op](*args)
    return op(*args)


def call(op: OpOverload, *args: Any) -> Any:
    """Calls `op` with all its arguments: past the dispatcher, unless something there must see the call."""
    if is_dynamo_compiling() or (result := run_directly(op, args)) is NotImplemented:
        return _dispatch(op, args)
    return result


def below_autograd(op: OpOverload, *args: Any) -> Any:
    result = run_kernel(op, args)
    return private.dispatch_below_autograd(op, args) if result is NotImplemented else result


def call_writing(op: OpOverload, written: Sequence[Tensor | list[Tensor] | None], *args: Any) -> Any:
    """Calls an operator without a gradient, and tells autograd which tensors it wrote: the stable ABI cannot.

    Inductor fails on an operator with one result that is given nothing to write, so a compiled call needs a tensor.
    """
    if is_dynamo_compiling() or (result := run_directly(op, args)) is NotImplemented:
        result = _dispatch(op, args)
    for tensors in written:
        if tensors is not None and not is_compiling():
            torch.autograd.graph.increment_version(tensors)
    return result


def with_defaults(op: OpOverload) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """The dispatcher leaves out the last arguments, as far as they have their defaults."""
    defaults = tuple(private.arguments_of(op).values())
    return lambda args: (*args, *defaults[len(args) :])


def _register(op: OpOverload, autograd_kernel: Callable[..., Any]) -> None:
    def under_vmap(*args: Any) -> Any:
        if op not in vmap_kernels:  # torch would loop over the samples
            raise NotImplementedError(f"{public_name(op)} does not run under vmap")
        return vmap_kernels[op](*args)

    registrations.impl(op, autograd_kernel, "Autograd")
    torch.library.register_vmap(op, under_vmap, lib=registrations)


def _register_autograd_kernel(op: OpOverload, record: Callable[..., Any], transform: Callable[..., Any]) -> None:
    completed = with_defaults(op)

    def kernel(*given: Any) -> Any:
        args = completed(given)
        if (result := run_directly(op, args)) is not NotImplemented:
            return result
        if is_sharded(op, args):
            return run_on_shards(op, args)
        if has_tangents(args):
            return transform(*args)
        if _wants_gradient(args):
            return transform(*args) if private.is_transforming() else record(*args)
        return private.dispatch_below_autograd(op, args)

    _recorders[op] = record
    record_with(op, record)
    _register(op, kernel)


def register_function(
    op: OpOverload,
    function: type[torch.autograd.Function],
    adapt: Callable[..., Any] | None = None,
    in_transforms: type[torch.autograd.Function] | None = None,
) -> None:
    """Makes `function`, whose forward calls `op` below autograd, the gradient of that operator.

    torch.library.register_autograd takes several times the host time, and fails under torch.func.

    Args:
        adapt: `adapt(apply, *args)` serves a function whose arguments or results are not the operator's, as where
            lists' tensors must be passed one by one.
        in_transforms: Takes the function's place under torch.func.
    """

    def adapted(apply: Callable[..., Any]) -> Callable[..., Any]:
        return partial(adapt, apply) if adapt else apply

    def transform(*args: Any) -> Any:
        if not hasattr(function, "tangents"):
            refuse_tangents(public_name(op), args)
        return adapted(transformable(in_transforms or function, torch.is_grad_enabled()))(*args)

    _appliers[op] = adapted(function.apply)
    _register_autograd_kernel(op, adapted(private.bare_apply(function)), transform)


def register_as_last_derivative(op: OpOverload, message: str) -> None:
    """For a backward operator: differentiating its results raises `message`."""

    class LastDerivative(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            return below_autograd(op, *args)

        @staticmethod
        def backward(ctx: Any, *_: Tensor) -> None:
            raise RuntimeError(message)

    register_function(op, LastDerivative)


def register_as_first_result(op: OpOverload, full: OpOverload) -> None:
    """Gives `op`, which returns the first result of `full`, that operator's gradient, autocast and fake kernel."""
    record = _recorders[full]

    def first(*args: Any) -> Any:
        return full(*args)[0]

    torch.library.register_fake(op, first)
    _register_autograd_kernel(op, lambda *args: record(*args)[0], first)
    follow_autocast(op)


def register_without_gradient(op: OpOverload, fake: Callable[..., Any]) -> None:
    """Registers the fake kernel of an operator whose results never require a gradient."""
    torch.library.register_fake(op, fake)
    _register(op, torch.library.fallthrough_kernel)
    _without_gradient.add(op)


def register_for_inference(op: OpOverload, fake: Callable[..., Any]) -> None:
    """Registers the fake kernel of an operator whose gradient is not built, and makes wanting one an error."""
    name = public_name(op)

    def refuse(*args: Any) -> None:
        refuse_tangents(name, args)
        raise RuntimeError(f"{name} has no gradient, got an input that requires one: call it under torch.no_grad()")

    torch.library.register_fake(op, fake)
    _register_autograd_kernel(op, refuse, refuse)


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
    if not torch.is_grad_enabled():
        return tuple(gradients)
    return tuple(None if each is None else _NoSecondDerivative.apply(each, message, grad, marker) for each in gradients)


def spare(tensors: list[Tensor] | None) -> list[Tensor] | None:
    """`list(tensors)`, or None. A scripted call passes copies, since the stable ABI moves the tensors out of a list."""
    return None if tensors is None else list(tensors)


def fence(tensors: list[Tensor]) -> None:
    """Goes before and after a scripted call that writes to lists, since TorchScript does not see such writes.

    It takes this for a write to any tensor that is in any list, so it neither moves nor reuses a read across it.
    """
    for tensor in tensors[:1]:
        tensor.requires_grad_(tensor.requires_grad)


def _autocast_kernel(op: OpOverload, device_type: str, keep: str) -> Callable[..., Any]:
    names = list(private.arguments_of(op))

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
        torch.set_autocast_enabled(device_type, False)
        try:
            return op(*(value if name == keep else cast(value) for name, value in zip(names, args, strict=False)))
        finally:
            torch.set_autocast_enabled(device_type, True)

    return kernel


def follow_autocast(op: OpOverload, keep: str = "") -> None:
    """Runs `op` in the user's autocast dtype, as torch.mm is. torch.library.register_autocast fixes one dtype.

    The argument named `keep` is not cast.
    """
    _following_autocast.add(op)
    add_observer(op, is_any_autocast_enabled)
    for device_type in ("cpu", "cuda"):
        registrations.impl(op, _autocast_kernel(op, device_type, keep), f"Autocast{device_type.upper()}")
