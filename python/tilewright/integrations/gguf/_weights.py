"""An open file, whose tensors become layers or plain tensors on request."""

import os

import torch
from torch import Tensor

from ...nn import TernaryEmbedding, TernaryLinear
from ._dense import dense_weights
from ._reader import Reader
from ._repack import packed_weights
from ._rotation import EMBEDDING, HEAD, NO_ROTATION, TIED_OUTPUT, Rotation, read_rotations


class Weights:
    def __init__(self, path: str | os.PathLike[str], device: torch.device) -> None:
        reader = Reader(path)
        self.metadata, self.stored, self.device = reader.metadata, reader.stored, device
        # Only the first part of a split model has the rotation's keys: the others would load as unrotated.
        self.metadata.checked("split.count", "1 (merge the parts with llama-gguf-split)", lambda n: n in (0, 1), 1)
        self._rotations = read_rotations(self.metadata, self.stored)
        for tensor in self.stored.values():
            if tensor.is_ternary and len(tensor.shape) != 2:
                raise ValueError(f"ternary tensor {tensor.name} must be a matrix, got shape {list(tensor.shape)}")

    def input_rotation(self, name: str) -> Rotation:
        """What the input of this matrix needs. A dense one has absorbed its rotation."""
        return self._rotations.get(name, NO_ROTATION) if self.stored[name].is_ternary else NO_ROTATION

    def dense(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return dense_weights(self.stored[name], self._rotations.get(name, NO_ROTATION), self.device, dtype)

    def linear(self, name: str, rotation: Rotation) -> TernaryLinear:
        packed, group = packed_weights(self.stored[name], self.device)
        return TernaryLinear.from_packed(packed, group=group, block=rotation.block, signs=rotation.signs)

    def embedding(self, dtype: torch.dtype) -> TernaryEmbedding:
        packed, group = packed_weights(self.stored[EMBEDDING], self.device)
        block, signs = self.input_rotation(EMBEDDING)
        return TernaryEmbedding.from_packed(packed, dtype, group=group, block=block, signs=signs)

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
        embedding.packed, group=embedding.group, block=embedding.block, signs=embedding.signs
    )
