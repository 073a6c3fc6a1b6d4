"""Functions on all the linear layers of a model."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._delayed import ScaleGroup
from ._microbatches import check_flag
from .linear import Float8Linear, check_options

Model = TypeVar("Model", bound=torch.nn.Module)


def _bound_forwards(layer: torch.nn.Module, name: str) -> list[str]:
    """The attributes that hold the layer's present `forward`. accelerate's hooks keep it in one, and call that."""
    method = MethodType(type(layer).forward, layer)
    holders = [key for key, value in vars(layer).items() if isinstance(value, MethodType) and value == method]
    if "forward" in vars(layer) and not holders and not isinstance(layer, Float8Linear):
        raise ValueError(
            f"layer {name!r} must have its class's forward, got {layer.forward!r}, which would not compute in FP8. "
            "Convert before it is replaced, or leave the layer out with filter"
        )
    return holders


def _report_reach(model: torch.nn.Module) -> None:
    converted = {layer.weight for layer in model.modules() if isinstance(layer, Float8Linear)}
    if not converted:
        kinds = {type(layer).__name__ for layer in model.modules() if next(layer.parameters(False), None) is not None}
        warnings.warn(
            "convert_to_float8 converted nothing. It takes the layers of type torch.nn.Linear that its filter allows, "
            f"and this model's parameters are in {', '.join(sorted(kinds)) or 'no layer'}",
            stacklevel=3,
        )
        return
    reached, total = (
        sum(each.numel() for each in parameters if not torch.nn.parameter.is_lazy(each))
        for parameters in (converted, model.parameters())
    )
    logging.getLogger("tilewright").info(
        "convert_to_float8 reached %.0f%% of the weights", 100 * reached / max(total, 1)
    )


def convert_to_float8(
    model: Model,
    recipe: str,
    filter: Callable[[torch.nn.Linear, str], bool] | None = None,
    *,
    history_length: int = 64,
    margin: int = 0,
    process_group: "dist.ProcessGroup | None" = None,
    reduce_amax: bool = True,
) -> Model:
    """Turns each ``torch.nn.Linear`` of ``model`` into a :class:`Float8Linear`, in place, and returns ``model``.

    Parameters, their ties and hooks stay as they are. Other subclasses of ``torch.nn.Linear`` are left alone, and a
    ``Float8Linear`` starts afresh with the new recipe. Convert before wrapping in DDP or FSDP2. It logs the share of
    the weights that it reached, and warns if that is none.

    Args:
        recipe: This and the keyword arguments are those of :class:`Float8Linear`.
        filter: ``filter(layer, name)`` tells whether to convert a layer.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 2))
        >>> model = convert_to_float8(model, "current", lambda layer, name: name != "1")
        >>> [type(layer).__name__ for layer in model]
        ['Float8Linear', 'Linear']
    """
    check_options(recipe, history_length, margin, process_group)
    chosen = {
        layer: _bound_forwards(layer, name)
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, Float8Linear) and (filter is None or filter(layer, name))
    }
    group = ScaleGroup(margin, process_group if reduce_amax else None)
    for layer, holders in chosen.items():
        layer.__class__ = Float8Linear
        layer._take_recipe(recipe, history_length, group)
        vars(layer).update(dict.fromkeys(holders, MethodType(Float8Linear.forward, layer)))
    _report_reach(model)
    return model


@contextmanager
def float8_microbatch(model: torch.nn.Module, is_first: bool | Tensor) -> Iterator[None]:
    """Gives ``is_first_microbatch`` to each :class:`Float8Linear` of ``model`` that is called inside the block.

    Example:
        >>> model = Float8Linear(32, 8)
        >>> for index, batch in enumerate(torch.randn(4, 16, 32)):
        ...     with float8_microbatch(model, is_first=index == 0):
        ...         model(batch).sum().backward()
    """
    check_flag("is_first", is_first)
    before = {layer: layer._is_first_microbatch for layer in model.modules() if isinstance(layer, Float8Linear)}
    for layer in before:
        layer._is_first_microbatch = is_first
    try:
        yield
    finally:
        for layer, flag in before.items():
            layer._is_first_microbatch = flag
