from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

# Tells whether something must see this thread's calls in the dispatcher.
_Observer: TypeAlias = Callable[[], object]

def configure(torch: ModuleType, observers: tuple[_Observer, ...], /) -> None: ...
def record_with(op: Any, record: Callable[..., Any], /) -> None:
    """`record` takes the place of `op`'s kernel where an argument requires a gradient."""

def add_observer(op: Any, observer: _Observer, /) -> None:
    """One more, for `op` alone."""

def run_directly(op: Any, args: tuple[Any, ...], /) -> Any:
    """Calls `op` with all its arguments. For a call that needs the dispatcher it only returns `NotImplemented`."""

def run_kernel(op: Any, args: tuple[Any, ...], /) -> Any:
    """The same, without what `record_with` and `add_observer` have set."""
