"""Faster forward passes for PyTorch Geometric's relational layers. Needs ``pip install tilewright[pyg]``."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

__all__ = ["disable", "enable"]

# The replacements repeat the layers' arithmetic, so each new release needs a look.
_TESTED = "2.8"
_originals: dict[tuple[type, str], Callable[..., Any]] = {}


def _replacement(original: Callable[..., Any], faster: Callable[..., Any]) -> Callable[..., Any]:
    """`faster` returns None for a call that it does not cover."""

    def method(*args: Any, **kwargs: Any) -> Any:
        result = faster(*args, **kwargs)
        return original(*args, **kwargs) if result is None else result

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's globals.
    # torch.compile limits the variants of a code object, so each wrapper gets its own.
    code = method.__code__.replace(co_name=original.__name__)
    return wraps(original)(FunctionType(code, original.__globals__, closure=method.__closure__))


def _check_version() -> None:
    advice = f"The integration needs torch_geometric {_TESTED}: pip install 'tilewright[pyg]'"
    try:
        import torch_geometric
    except ImportError as error:
        raise type(error)(f"{error}. {advice}", name=error.name) from error
    if torch_geometric.__version__.split(".")[:2] != _TESTED.split("."):
        raise ImportError(f"torch_geometric {torch_geometric.__version__} is untested. {advice}")


class _Scope:
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def enable() -> _Scope:
    """Speeds up every ``HeteroLinear``, ``HeteroDictLinear``, ``RGCNConv`` and ``HGTConv``, old or new, in all threads.

    Calling this again does no harm. In a ``with`` statement it lasts to the end of the block, unless it was on before.
    """
    if _originals:
        return _Scope(was_enabled=True)
    _check_version()
    from torch_geometric.nn import HeteroDictLinear, HeteroLinear, HGTConv, RGCNConv

    from . import _hgt, _linear, _rgcn

    faster_methods: dict[tuple[type, str], Callable[..., Any]] = {
        (HeteroLinear, "forward"): _linear.hetero_forward,
        (HeteroDictLinear, "forward"): _linear.dict_forward,
        (RGCNConv, "forward"): _rgcn.forward,
        (HGTConv, "_construct_src_node_feat"): _hgt.source_features,
    }
    for (layer, name), faster in faster_methods.items():
        _originals[layer, name] = getattr(layer, name)
        setattr(layer, name, _replacement(_originals[layer, name], faster))
    return _Scope(was_enabled=False)


def disable() -> None:
    """Gives the layers their own methods back."""
    while _originals:
        (layer, name), original = _originals.popitem()
        setattr(layer, name, original)
