"""The cast of an input that several layers read in a row, as a query, a key and a value projection do.

A write through `data` or by a collective leaves a tensor's version as it was. So a cast is offered only while
`torch.nn.Linear` would hold that input for its backward pass, when no such write is allowed, and to each layer once.
"""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...ops.library import is_capturing
from ...ops.torch_private import version_of
from ._recipes import Casts, Recipe


def _stamp(x: Tensor, recipe: Recipe) -> tuple[Any, ...]:
    stream = torch.accelerator.current_stream(x.device) if x.is_cuda else None
    return x.data_ptr(), version_of(x), stream, is_capturing(x), recipe.name, recipe.margin


class SharedInput:
    latest: ClassVar["SharedInput | None"] = None

    def __init__(self, x: Tensor, weight: Tensor, recipe: Recipe, casts: Casts, node: Any) -> None:
        self._x, self._node = (weakref.ref(each, SharedInput.forget) for each in (x, node))
        self._stamp, self._casts, self._served = _stamp(x, recipe), casts, {id(weight)}

    @classmethod
    def forget(cls, *_: Any) -> None:
        cls.latest = None

    @classmethod
    def take(cls, x: Tensor, weight: Tensor, recipe: Recipe) -> Casts | None:
        latest = cls.latest
        if latest and latest._x() is x and id(weight) not in latest._served and latest._stamp == _stamp(x, recipe):
            latest._served.add(id(weight))
            return latest._casts
        cls.latest = None
        return None
