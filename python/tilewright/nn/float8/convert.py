"""Functions on all the linear layers of a model."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.float8_linear import PER_TENSOR
from .._forwards import change_class, has_foreign_forward
from ..experts import EXPERT_FINDERS
from ._delayed import ScaleGroup
from ._gathered import set_gathering
from ._microbatches import check_flag
from .linear import Float8Linear, check_options

Model = TypeVar("Model", bound=torch.nn.Module)


def _check_forward(layer: torch.nn.Module, name: str) -> None:
    if has_foreign_forward(layer) and not isinstance(layer, Float8Linear):
        raise ValueError(
            f"layer {name!r} must have its class's forward, got {layer.forward!r}, which would not compute in FP8. "
            "Convert before it is replaced, or leave the layer out with filter"
        )


def gains_from_float8(layer: torch.nn.Linear, name: str = "") -> bool:
    """A ``filter`` for :func:`convert_to_float8`: whether the layer's GEMMs can save more time than its casts take.

    That holds from 1024 x 1024 features, or 576 x 4608. A short step also needs enough tokens to hide its host time.

    Example:
        >>> gains_from_float8(torch.nn.Linear(2048, 1024)), gains_from_float8(torch.nn.Linear(4096, 128))
        (True, False)
    """
    return layer.in_features * layer.out_features >= 512 * (layer.in_features + layer.out_features)


def _warn_of_narrow_layers(names: dict[torch.nn.Linear, str]) -> None:
    if narrow := [layer for layer in names if not gains_from_float8(layer)]:
        warnings.warn(
            f"convert_to_float8: {len(narrow)} of {len(names)} layers are too narrow to gain from FP8, such as "
            f"{names[narrow[0]]!r} with {narrow[0].in_features} x {narrow[0].out_features} features. "
            "To leave them out, pass filter=tilewright.nn.gains_from_float8",
            stacklevel=3,
        )


def _report_reach(model: torch.nn.Module, experts: list[torch.nn.Module]) -> None:
    converted = {layer.weight for layer in model.modules() if isinstance(layer, Float8Linear)}
    converted.update(
        each for module in experts if getattr(module, "recipe", None) for each in module.parameters() if each.dim() == 3
    )
    if not converted:
        kinds = {type(layer).__name__ for layer in model.modules() if next(layer.parameters(False), None) is not None}
        warnings.warn(
            "convert_to_float8 converted nothing. It takes the layers of type torch.nn.Linear that its filter allows, "
            "and for the recipe 'blockwise' the experts that tilewright runs. "
            f"This model's parameters are in {', '.join(sorted(kinds)) or 'no layer'}",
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
    gather_in_float8: bool = False,
) -> Model:
    """Turns each ``torch.nn.Linear`` of ``model`` into a :class:`Float8Linear`, in place, and returns ``model``.

    Parameters, their ties and hooks stay as they are. Other subclasses of ``torch.nn.Linear`` are left alone, and a
    ``Float8Linear`` starts afresh with the new recipe. Convert before wrapping in DDP or FSDP2. It logs the share of
    the weights that it reached, and warns if that is none, or if some layers are too narrow to gain.

    Args:
        recipe: This and the next four keyword arguments are those of :class:`Float8Linear`. ``"blockwise"`` also
            converts :class:`Experts`, and transformers' experts under our back end.
        filter: ``filter(layer, name)`` tells whether to convert a layer. Experts come to it under their own name, as
            a layer of the shape of one expert's first projection.
        gather_in_float8: Has FSDP2 gather the weights in FP8, except tied ones. For ``"delayed"`` and ``"current"``.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 2))
        >>> model = convert_to_float8(model, "current", lambda layer, name: name != "1")
        >>> [type(layer).__name__ for layer in model]
        ['Float8Linear', 'Linear']
    """
    check_options(recipe, history_length, margin, process_group)
    if gather_in_float8 and recipe not in PER_TENSOR:
        raise ValueError(f"gather_in_float8 needs the recipe {' or '.join(PER_TENSOR)}, got {recipe!r}")
    names: dict[Any, str] = {
        layer: name
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, Float8Linear) and (filter is None or filter(layer, name))
    }
    for layer, name in names.items():
        _check_forward(layer, name)
    experts = {module: (name, sizes) for find in EXPERT_FINDERS for name, module, sizes in find(model)}
    chosen_experts = [
        module
        for module, (name, (width, inner)) in experts.items()
        if recipe == "blockwise"
        and width % 16 == inner % 16 == 0
        and (filter is None or filter(torch.nn.Linear(width, 2 * inner, device="meta"), name))
    ]
    uses = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(False))
    if gather_in_float8 and (
        sharded := [name for layer, name in names.items() if hasattr(layer.weight, "device_mesh")]
    ):
        raise ValueError(
            f"gather_in_float8 needs a model that is not sharded yet, got a DTensor in layer {sharded[0]!r}"
        )

    group = ScaleGroup(margin, process_group if reduce_amax else None)
    for layer in names:
        change_class(layer, Float8Linear)
        layer._take_recipe(recipe, history_length, group)
        layer._gathers_in_float8 = gather_in_float8 and uses[id(layer.weight)] == 1
        set_gathering(layer.weight, layer._gathers_in_float8)
    for module in chosen_experts:
        vars(module)["recipe"] = recipe
    _report_reach(model, list(experts))
    _warn_of_narrow_layers(names)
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
