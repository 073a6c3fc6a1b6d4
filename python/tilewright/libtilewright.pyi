from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

def configure(
    torch: ModuleType, observers: tuple[Callable[[], object], ...], has_storage: Callable[[Tensor], bool], /
) -> None:
    """Each of `observers` tells whether something must see this thread's calls in the dispatcher."""

def run_directly(op: Any, args: tuple[Any, ...], has_gradient: bool, /) -> Any:
    """The results of `op`'s kernel, given all its arguments.

    It runs nothing and returns `NotImplemented` for a call that needs the dispatcher, and with `has_gradient` it
    returns `...` for one that autograd must record.
    """
