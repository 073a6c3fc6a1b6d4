"""What a ternary layer shows as its `weight` to code that takes it for a torch.nn.Linear."""

from typing import Any

from torch import Tensor

from ..ops.torch_private import make_wrapper_subclass


class PackedWeight(Tensor):
    """It tells a shape and a device, which adapters ask for, and holds no values: a write to a copy would be lost."""

    def __new__(cls, packed: Tensor, rows: int, width: int) -> "PackedWeight":
        return make_wrapper_subclass(cls, (rows, width), dtype=packed.dtype, device=packed.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={list(self.shape)}, device={self.device})"

    @property
    def data(self) -> Tensor:
        raise _no_values()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise _no_values()

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _no_values()


def _no_values() -> Exception:
    return RuntimeError(
        "a TernaryLinear's weight is packed, so it cannot be read, changed or merged with an adapter. Keep the adapter "
        "beside it; tilewright.pq2_dequantize(layer.packed) gives the values"
    )
