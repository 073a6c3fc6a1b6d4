"""Changing a layer's class under accelerate's hooks, which keep its `forward` in an attribute and call that."""

from types import MethodType

import torch


def forward_holders(layer: torch.nn.Module) -> list[str]:
    """The attributes that hold the `forward` of the layer's present class."""
    method = MethodType(type(layer).forward, layer)
    return [key for key, value in vars(layer).items() if isinstance(value, MethodType) and value == method]


def has_foreign_forward(layer: torch.nn.Module) -> bool:
    return "forward" in vars(layer) and not forward_holders(layer)


def change_class(layer: torch.nn.Module, new_class: type) -> None:
    holders = forward_holders(layer)
    layer.__class__ = new_class
    vars(layer).update(dict.fromkeys(holders, MethodType(type(layer).forward, layer)))
