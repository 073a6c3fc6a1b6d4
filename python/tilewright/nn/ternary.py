"""Linear and embedding layers whose weights stay packed, as the bytes of a GGUF tensor."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..ops.hadamard import hadamard
from ..ops.ternary import GROUP_BYTES, pq2_embedding, pq2_linear, pq2_quantize
from ._packed_weight import PackedWeight
from ._rotated import Device, RotatedModule

_SLAB_WEIGHTS = 1 << 22


def _group_bytes(group: int, bits: int) -> int:
    if (group, 2) not in GROUP_BYTES:
        raise ValueError(f"group must be 128 or 64, got {group}")
    if (group, bits) not in GROUP_BYTES:
        raise ValueError(f"bits must be 2, or 1 with a group of 128, got {bits} with {group}")
    return GROUP_BYTES[group, bits]


def _zero_weights(rows: int, width: int, group: int, device: Device, bits: int = 2) -> Tensor:
    group_bytes = _group_bytes(group, bits)
    if width % group:
        raise ValueError(f"the weight's rows must have a multiple of group {group} values, got {width}")
    return torch.zeros(rows, width // group * group_bytes, dtype=torch.uint8, device=device)


def _weight_shape(packed: Tensor, group: int, bits: int) -> tuple[int, int]:
    group_bytes = _group_bytes(group, bits)
    if packed.dtype != torch.uint8 or packed.dim() != 2 or packed.shape[1] % group_bytes:
        raise ValueError(
            f"packed must be a uint8 matrix with {group_bytes} bytes for each group of {group}, "
            f"got {packed.dtype} of shape {list(packed.shape)}"
        )
    return packed.shape[0], packed.shape[1] // group_bytes * group


class _TernaryLayer(RotatedModule):
    packed: Tensor
    bits = 2  # also of a layer that was pickled before there was a choice

    def _adopt(self, packed: Tensor, signs: Tensor | None) -> None:
        """Gives a layer that was built on the meta device its weights."""
        width = _weight_shape(packed, self.group, self.bits)[1]
        state = RotatedModule(width, self.block, signs, packed.device, self.group)
        self.packed, self.signs, self.layout = packed, state.signs, state.layout

    def _quantize(self, weight: Tensor) -> None:
        """H is symmetric and its own inverse, so rows are rotated just as inputs are, for either kind of layer."""
        rows = max(1, _SLAB_WEIGHTS // max(1, weight.shape[1]))
        for packed, slab in zip(self.packed.split(rows), weight.detach().split(rows), strict=True):
            if self.block is not None:
                slab = hadamard(slab.float(), self.block, self.signs)
            packed.copy_(pq2_quantize(slab, self.group))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Takes the stored weights with the bits that they have: 0.1.0 held Q1_0 in two."""
        stored, (rows, width) = state_dict.get(prefix + "packed"), _weight_shape(self.packed, self.group, self.bits)
        other = 3 - self.bits
        if self.group == 128 and stored is not None and stored.shape == (rows, width // 128 * GROUP_BYTES[128, other]):
            self._check_layout(state_dict, prefix)
            self.packed, self.bits = self.packed.new_empty(stored.shape), other
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"group={self.group}, bits={self.bits}, block={self.block}"


class TernaryLinear(_TernaryLayer, torch.nn.Linear):
    """``torch.nn.Linear`` with packed ternary weights: ``W @ x + bias``, or ``W @ H(signs * x) + bias`` with a block.

    A new layer is all zeros, ready for ``load_state_dict``. Gradients reach the input and the bias. Its
    ``weight`` has a shape and a device, for adapters such as PEFT's LoRA, and no values.

    Args:
        dtype: The bias's. The result has the input's dtype.
        group: How many weights share a scale: 128, or 64 for the blocks of GGUF's Q2_0.
        bits: Of each weight: 2, or 1 for the blocks of GGUF's Q1_0.
        block: The size of the Hadamard rotation of the input, or None for no rotation.

    Example:
        >>> dense = torch.nn.Linear(128, 2, bias=False)
        >>> _ = torch.nn.init.constant_(dense.weight, 0.5)
        >>> TernaryLinear.from_dense(dense)(torch.ones(128)).tolist()
        [64.0, 64.0]
    """

    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    __jit_unused_properties__ = ["weight"]  # noqa: RUF012

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        group: int = 128,
        bits: int = 2,
        block: int | None = None,
    ) -> None:
        super().__init__(in_features, block, None, device, group)
        self.bits = bits
        self.in_features = in_features
        self.out_features = out_features
        self.register_buffer("packed", _zero_weights(out_features, in_features, group, device, bits))
        self.register_parameter(
            "bias", torch.nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    @classmethod
    def from_packed(
        cls,
        packed: Tensor,
        bias: Tensor | None = None,
        *,
        group: int = 128,
        bits: int = 2,
        block: int | None = None,
        signs: Tensor | None = None,
    ) -> "TernaryLinear":
        """Wraps ``packed`` and ``bias`` without copying them. With a block, the weights must be rotated already."""
        rows, width = _weight_shape(packed, group, bits)
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"bias must have shape [{rows}], got {list(bias.shape)}")
        layer = cls(width, rows, False, "meta", group=group, bits=bits, block=block)
        layer._adopt(packed, signs)
        if bias is not None:
            layer.bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        return layer

    @classmethod
    def from_dense(
        cls, linear: torch.nn.Linear, *, group: int = 128, block: int | None = None, signs: Tensor | None = None
    ) -> "TernaryLinear":
        """Rotates ``linear``'s weights if there is a block, and rounds them with :func:`tilewright.pq2_quantize`."""
        packed = _zero_weights(linear.out_features, linear.in_features, group, linear.weight.device)
        layer = cls.from_packed(packed, copy.deepcopy(linear.bias), group=group, block=block, signs=signs)
        layer._quantize(linear.weight)
        return layer

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return PackedWeight(self.packed, self.out_features, self.in_features)

    def reset_parameters(self) -> None:
        """Packed weights are loaded, not drawn."""

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        if block is not None:
            x = hadamard(x, block, self.signs)
        return self._if_block_fits(pq2_linear(x, self.packed, self.bias, self.group, self.bits))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {super().extra_repr()}"


class TernaryEmbedding(_TernaryLayer):
    """``torch.nn.Embedding`` with packed ternary rows, which come out as ``signs * H(row)`` if there is a block.

    A new layer is all zeros, ready for ``load_state_dict``.

    Args:
        dtype: The result's. It follows ``.to(dtype)`` and ``.half()``.
        group: How many weights share a scale: 128, or 64 for the blocks of GGUF's Q2_0.
        bits: Of each weight: 2, or 1 for the blocks of GGUF's Q1_0.
        block: The size of the Hadamard rotation in which the rows are stored, or None for no rotation.

    Example:
        >>> dense = torch.nn.Embedding.from_pretrained(torch.eye(128))
        >>> TernaryEmbedding.from_dense(dense).half()(torch.tensor(1))[:3]
        tensor([0., 1., 0.], dtype=torch.float16)
    """

    dtype_marker: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        group: int = 128,
        bits: int = 2,
        block: int | None = None,
    ) -> None:
        super().__init__(embedding_dim, block, None, device, group)
        self.bits = bits
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.register_buffer("packed", _zero_weights(num_embeddings, embedding_dim, group, device, bits))
        # Casts of a module reach only its floating-point tensors, and this layer has no other.
        self.register_buffer("dtype_marker", torch.empty(0, device=device, dtype=dtype))

    @classmethod
    def from_packed(
        cls,
        packed: Tensor,
        dtype: torch.dtype | None = None,
        *,
        group: int = 128,
        bits: int = 2,
        block: int | None = None,
        signs: Tensor | None = None,
    ) -> "TernaryEmbedding":
        """Wraps ``packed`` without copying it. With a block, the rows must be rotated already."""
        layer = cls(*_weight_shape(packed, group, bits), device="meta", group=group, bits=bits, block=block)
        layer._adopt(packed, signs)
        layer.dtype_marker = torch.empty(0, device=packed.device, dtype=dtype)
        return layer

    @classmethod
    def from_dense(
        cls, embedding: torch.nn.Embedding, *, group: int = 128, block: int | None = None, signs: Tensor | None = None
    ) -> "TernaryEmbedding":
        """Rotates ``embedding``'s rows if there is a block, and rounds them with :func:`tilewright.pq2_quantize`."""
        if embedding.max_norm is not None:
            raise ValueError(f"embedding.max_norm must be None, since packed rows are fixed, got {embedding.max_norm}")
        weight = embedding.weight
        packed = _zero_weights(embedding.num_embeddings, embedding.embedding_dim, group, weight.device)
        layer = cls.from_packed(packed, weight.dtype, group=group, block=block, signs=signs)
        layer._quantize(weight)
        return layer

    def forward(self, ids: Tensor) -> Tensor:
        rows = pq2_embedding(ids, self.packed, self.dtype_marker.dtype, self.group, self.bits)
        block = self.block
        if block is not None:
            rows = hadamard(rows, block, self.signs, True)
        return self._if_block_fits(rows)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {super().extra_repr()}"
