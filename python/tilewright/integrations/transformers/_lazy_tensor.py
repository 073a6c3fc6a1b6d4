"""Stands in for a tensor that few models look at, and builds it for those that do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.torch_private import DisableTorchFunctionSubclass, tree_map_only


class LazyTensor:
    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.ndim, self.dtype, self.device = shape, len(shape), dtype, device
        self.built: Tensor | None = None

    def build(self) -> Tensor:
        raise NotImplementedError

    @property
    def tensor(self) -> Tensor:
        if torch.compiler.is_compiling():  # which allows no side effect within a checkpoint
            return self.build()
        if self.built is None:
            self.built = self.build()
        return self.built

    def to(self, target: Any = None, *args: Any, **kwargs: Any) -> "LazyTensor | Tensor":
        """Hooks move every argument to their layer's device, which attention does for itself."""
        if target is not None and not isinstance(target, torch.dtype | Tensor) and not args and "dtype" not in kwargs:
            return self
        return self.tensor.to(*(() if target is None else (target,)), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and callable(args[0]):  # a compiled checkpoint, which only hands its arguments on
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor, name)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda lazy, *args: getattr(lazy.tensor, name)(*args)


for _operator in ["getitem", "add", "radd", "sub", "rsub", "mul", "rmul", "neg", "eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(LazyTensor, f"__{_operator}__", _forwarded(f"__{_operator}__"))
