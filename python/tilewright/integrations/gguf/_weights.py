"""An open file, whose tensors become layers or plain tensors on request."""

import itertools
import os

import torch
from torch import Tensor

from ...nn import TernaryEmbedding, TernaryLinear
from ._dense import dense_weights
from ._parts import open_parts
from ._repack import Packed, packed_weights
from ._rotation import EMBEDDING, HEAD, NO_ROTATION, TIED_OUTPUT, Rotation, read_rotations


class Weights:
    def __init__(self, path: str | os.PathLike[str], device: torch.device) -> None:
        self._parts, self.device = open_parts(path), device
        self.metadata = self._parts[0].metadata
        self.stored = {name: tensor for part in self._parts for name, tensor in part.stored.items()}
        self.rotations = read_rotations(self.metadata, self.stored)
        for tensor in self.stored.values():
            if tensor.is_ternary and len(tensor.shape) != 2:
                raise ValueError(f"ternary tensor {tensor.name} must be a matrix, got shape {list(tensor.shape)}")

    def input_rotation(self, name: str) -> Rotation:
        """What the input of this matrix needs. A dense one has absorbed its rotation."""
        return self.rotations.get(name, NO_ROTATION) if self.stored[name].is_ternary else NO_ROTATION

    def split(self, name: str, parts: dict[str, int]) -> None:
        """Puts tensors of so many rows in the place of a merged one, if there is one."""
        if name not in self.stored:
            return
        merged, total = self.stored.pop(name), sum(parts.values())
        if merged.shape[:1] != (total,) or len(merged.shape) > 2:
            raise ValueError(
                f"tensor {name} must have {total} rows, by the file's keys, got shape {list(merged.shape)}"
            )
        for (part, rows), end in zip(parts.items(), itertools.accumulate(parts.values()), strict=True):
            if part in self.stored:
                raise ValueError(f"tensor {part} appears twice: by itself, and as a part of {name}")
            data = merged.rows.reshape(total, -1)[end - rows : end].reshape(rows if merged.shape[1:] else 1, -1)
            self.stored[part] = merged._replace(name=part, shape=(rows, *merged.shape[1:]), rows=data)
            if name in self.rotations:
                self.rotations[part] = self.rotations[name]

    def dense(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        weights = dense_weights(self.stored[name], self.rotations.get(name, NO_ROTATION), self.device, dtype)
        self._release_pages()
        return weights

    def linear(self, name: str, rotation: Rotation) -> TernaryLinear:
        packed, group, bits = self._packed(name)
        return TernaryLinear.from_packed(packed, group=group, bits=bits, block=rotation.block, signs=rotation.signs)

    def embedding(self, dtype: torch.dtype) -> TernaryEmbedding:
        packed, group, bits = self._packed(EMBEDDING)
        block, signs = self.input_rotation(EMBEDDING)
        return TernaryEmbedding.from_packed(packed, dtype, group=group, bits=bits, block=block, signs=signs)

    def _packed(self, name: str) -> Packed:
        packed = packed_weights(self.stored[name], self.device)
        self._release_pages()
        return packed

    def _release_pages(self) -> None:
        for part in self._parts:
            part.release_pages()

    def load_all(self) -> dict[str, TernaryLinear | TernaryEmbedding | Tensor]:
        loaded: dict[str, TernaryLinear | TernaryEmbedding | Tensor] = {}
        for name, tensor in self.stored.items():
            if not tensor.is_ternary:
                loaded[name] = self.dense(name)
            elif name == EMBEDDING:
                loaded[name] = self.embedding(torch.float32)
            else:
                loaded[name] = self.linear(name, self.input_rotation(name))
        if self.metadata.get(TIED_OUTPUT):
            embedding = loaded[EMBEDDING]
            loaded[HEAD] = tied_head(embedding) if isinstance(embedding, TernaryEmbedding) else embedding
        return loaded


def tied_head(embedding: TernaryEmbedding) -> TernaryLinear:
    return TernaryLinear.from_packed(
        embedding.packed, group=embedding.group, bits=embedding.bits, block=embedding.block, signs=embedding.signs
    )
