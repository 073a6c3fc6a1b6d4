"""Checks of the arguments that users pass to a model."""

import operator
import reprlib
from collections.abc import Iterable
from typing import Any

import torch


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if not (hasattr(value, "__index__") and low <= value and (high is None or value <= high)):
        wanted = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {wanted}, got {value!r}")


def usable_device(device: torch.device | str | None) -> torch.device:
    device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be the CPU or one of the {torch.cuda.device_count()} GPUs here, got {device}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def token_ids(name: str, ids: Iterable[int], vocabulary: int) -> list[int]:
    try:
        values = [operator.index(token) for token in (ids.tolist() if isinstance(ids, torch.Tensor) else ids)]
    except TypeError:
        raise ValueError(f"{name} must be a list of token ids, got {reprlib.repr(ids)}") from None
    for position, token in enumerate(values):
        if not 0 <= token < vocabulary:
            raise ValueError(f"{name} must hold ids from 0 to {vocabulary - 1}, got {token} at position {position}")
    return values
