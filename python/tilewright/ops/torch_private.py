"""Every private name of torch's that the package uses. None has a public equal, unless a comment says so."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

# The dispatcher

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_profiling = torch._C._autograd._profiler_enabled
is_tracing = torch._C._is_tracing  # torch.jit.is_tracing takes three times as long, on every call
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass


def arguments_of(op: OpOverload) -> dict[str, Any]:
    """Their names, each with its default."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def dispatch_below_autograd(op: OpOverload, args: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def dispatch_to_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Past the fake kernel too."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


# Autograd and torch.func

any_requires_grad = torch._C._any_requires_grad
current_backward_pass = torch._C._current_graph_task_id
is_transforming = torch._C._are_functorch_transforms_active
is_tracked_by_transform = torch._C._functorch.is_gradtrackingtensor


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its preparations for torch.func, which take as long as the rest."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def at_one_level(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function that records for the transform at hand alone, as torch's own Autograd kernels do."""
    bases = (torch.autograd.function._SingleLevelFunction,)
    function: Any = type(name, bases, {key: staticmethod(method) for key, method in methods.items()})

    def apply(*args: Any) -> Any:
        with enable_single_level_autograd_function():
            return function.apply(*args)

    return apply


@contextmanager
def recording(grad_enabled: bool) -> Iterator[None]:
    """Inside a Function, which turns both modes off, lets the outer transforms record again."""
    with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
        yield


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """The count of the writes to it."""
    return tensor._version


# The compiler. torch.compiler's `disable` and `assume_constant_result` take seconds to import it.

not_compiled = torch._disable_dynamo


def constant_when_compiled(function: Function) -> Function:
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def emulate_precision_casts(enabled: bool) -> bool:
    """Sets Inductor's switch, and returns what it was."""
    from torch._inductor import config

    before, config.emulate_precision_casts = config.emulate_precision_casts, enabled
    return bool(before)


# Operators

assert_async = torch._assert_async
foreach_copy_, foreach_zero_ = torch._foreach_copy_, torch._foreach_zero_
unscale_gradients_ = torch._amp_foreach_non_finite_check_and_unscale_
FUSED_OPTIMIZERS = (torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_, torch._fused_adagrad_)
pin_memory, to_copy = torch.ops.aten._pin_memory, torch.ops.aten._to_copy


# Modules and distributed training


def local_tensor(tensor: Tensor) -> Tensor:
    """Of a DTensor, past autograd, which `to_local` would involve. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return any(len(kind) for kind in hooks)


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_called_by_fully_shard() -> bool:
    """Whether the caller's caller is a part of it."""
    return ".fsdp._fully_shard." in sys._getframe(2).f_globals.get("__name__", "")


def process_group_named(name: str) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
