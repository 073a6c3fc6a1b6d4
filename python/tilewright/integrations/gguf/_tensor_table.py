"""Finds each tensor's type and bytes, and checks that they lie within the file."""

import math
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int

    def byte_count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


Q1_0 = TensorType("Q1_0", 128, 18)
Q2_0 = TensorType("Q2_0", 64, 18)
PQ2_0 = TensorType("PQ2_0", 128, 34)
PTQ1_0 = TensorType("PTQ1_0", 128, 28)
TQ1_0 = TensorType("TQ1_0", 256, 54)
TQ2_0 = TensorType("TQ2_0", 256, 66)

_Q2_0_ID = 42
_TERNARY_TYPES = {34: TQ1_0, 35: TQ2_0, 41: Q1_0, _Q2_0_ID: Q2_0, 142: PQ2_0, 143: PTQ1_0}
_TYPES = {int(kind): TensorType(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | _TERNARY_TYPES


class TensorEntry(NamedTuple):
    """A row of the header's table. The shape is in torch's order."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: TensorType
    rows: np.ndarray  # the mapped bytes, as a matrix

    @property
    def is_ternary(self) -> bool:
        return self.type in _TERNARY_TYPES.values()


def locate_tensors(entries: list[TensorEntry], data: np.ndarray, alignment: int) -> dict[str, StoredTensor]:
    entries = sorted(entries, key=lambda entry: entry.offset)
    ends = [entry.offset for entry in entries[1:]] + [len(data)]
    rooms = [(entry, end - entry.offset) for entry, end in zip(entries, ends, strict=False)]
    types = _TYPES | {_Q2_0_ID: _meaning_of_q2_0(rooms, alignment)}
    stored = {}
    for (name, shape, type_id, offset), room in rooms:
        if name in stored:
            raise ValueError(f"tensor {name} appears twice")
        if type_id not in types:
            raise ValueError(f"tensor {name} has the unknown type {type_id}")
        kind = types[type_id]
        if 0 in shape or math.prod(shape[-1:]) % kind.block_weights:
            raise ValueError(
                f"tensor {name} must have one or more rows of whole {kind.name} blocks of {kind.block_weights}, "
                f"got shape {list(shape)}"
            )
        if offset % alignment:
            raise ValueError(f"tensor {name} must start at a multiple of {alignment}, got offset {offset}")
        size = kind.byte_count(shape)
        if offset + size > len(data):
            raise ValueError(
                f"the file is truncated: tensor {name} ends at byte {offset + size} of {len(data)} of data"
            )
        if size > room:
            raise ValueError(f"tensor {name} needs {size} bytes, but the next tensor starts after {room}")
        stored[name] = StoredTensor(name, shape, kind, data[offset : offset + size].reshape(math.prod(shape[:-1]), -1))
    return stored


def _meaning_of_q2_0(rooms: list[tuple[TensorEntry, int]], alignment: int) -> TensorType:
    """Older files have PQ2_0's layout under Q2_0's id. Only the room that their tensors take shows it."""

    def fills(kind: TensorType, shape: tuple[int, ...], room: int) -> bool:
        size = kind.byte_count(shape)
        return math.prod(shape[-1:]) % kind.block_weights == 0 and size <= room <= size + -size % alignment

    verdicts = {
        (fills(PQ2_0, entry.shape, room), fills(Q2_0, entry.shape, room))
        for entry, room in rooms
        if entry.type_id == _Q2_0_ID
    }
    return PQ2_0 if (True, False) in verdicts and (False, True) not in verdicts else Q2_0
