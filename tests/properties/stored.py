"""A case's tensors, each in memory of its own that can be copied to any device with its layout."""

from dataclasses import dataclass

import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
FILLER = 0xFF  # NaN in every floating-point dtype but the fnuz ones, and -1 as an index


@dataclass(eq=False)
class Stored:
    memory: torch.Tensor  # bytes, which end with the last element so that a sanitizer sees a read beyond it
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    offset: int
    written: bool = False  # by the operator
    stays_on_cpu: bool = False

    @classmethod
    def of(cls, values, strides, offset, **roles):
        last = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        elements = last + 1 if values.numel() else offset
        memory = torch.full([elements * values.itemsize], FILLER, dtype=torch.uint8)
        stored = cls(memory, values.dtype, tuple(values.shape), tuple(strides), offset, **roles)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        stored.bits(memory)[distinct] = values.view(INTEGERS[values.itemsize])[distinct]
        return stored

    def view(self, memory):
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def bits(self, memory):
        return self.view(memory).view(INTEGERS[self.dtype.itemsize])

    def __repr__(self):
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} strides {self.strides} + {self.offset}"


def map_stored(function, value):
    """Applies `function` to each Stored in nested lists."""
    if isinstance(value, list):
        return [map_stored(function, item) for item in value]
    return function(value) if isinstance(value, Stored) else value
