"""Converts each ternary type, without loss, to the blocks that the operators read."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ._tensor_table import PQ2_0, PTQ1_0, Q1_0, Q2_0, TQ1_0, TQ2_0, StoredTensor, TensorType

_SLAB_BLOCKS = 1 << 12
_FOUR_ZEROS = 0x55


class Packed(NamedTuple):
    matrix: Tensor
    group: int
    bits: int


def packed_weights(tensor: StoredTensor, device: torch.device) -> Packed:
    """It is always a copy: a map would follow the file's changes."""
    rows, kind = torch.from_numpy(tensor.rows), tensor.type
    if kind in (PQ2_0, Q1_0) or (kind == Q2_0 and not _pairs_share_scales(rows)):
        return Packed(rows.to(device, copy=True), kind.block_weights, 1 if kind == Q1_0 else 2)
    groups = -(-kind.block_weights // PQ2_0.block_weights)  # that one conversion gives
    blocks = rows.view(-1, kind.byte_count((groups * PQ2_0.block_weights,)))
    packed = torch.empty(len(blocks), groups, PQ2_0.block_bytes, dtype=torch.uint8, device=device)
    step = _SLAB_BLOCKS if device.type == "cpu" else 32 * _SLAB_BLOCKS  # a GPU's time goes into launches
    for target, slab in zip(packed.split(step), blocks.split(step), strict=True):
        scales, codes = _SCALES_AND_CODES[kind](slab.to(device))
        target[..., :2], target[..., 2:] = scales[:, None], codes.view(len(slab), groups, -1)
    return Packed(packed.view(len(rows), -1), PQ2_0.block_weights, 2)


def held_bytes(tensor: StoredTensor, dtype: torch.dtype) -> int:
    """At most, once it is loaded into a model."""
    if not tensor.is_ternary:
        return math.prod(tensor.shape) * dtype.itemsize
    return (tensor.type if tensor.type in (Q1_0, Q2_0) else PQ2_0).byte_count(tensor.shape)


def _bytes_of(codes: Tensor) -> Tensor:
    return codes[:, 0::4].add(codes[:, 1::4], alpha=4).add_(codes[:, 2::4], alpha=16).add_(codes[:, 3::4], alpha=64)


def _from_base_three(blocks: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """A byte is a fraction of 256 with five digits. Each digit of a run of bytes is a run of weights.

    A block has runs of `run` bytes and of half as many, then an eighth as many bytes with four digits, then its scale.
    """
    *runs, scales = blocks.split([run, run // 2, run // 8, 2], dim=1)
    moved = [part * 3**digit for part, digits in zip(runs, (5, 5, 4), strict=True) for digit in range(digits)]
    fractions = torch.cat(moved, dim=1)
    return scales, _bytes_of((fractions > 85).view(torch.uint8) + (fractions > 170))


def _from_tq2_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The four codes of a byte are 32 weights apart."""
    codes = [half >> shift & 3 for half in blocks[:, :64].split(32, dim=1) for shift in (0, 2, 4, 6)]
    return blocks[:, 64:], _bytes_of(torch.cat(codes, dim=1))


def _scales_of_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The bits of the two scales in each pair of Q2_0 blocks, and which are zero, of either sign."""
    scales = pairs.view(torch.int16)[:, :: Q2_0.block_bytes // 2]
    return scales, scales & 0x7FFF == 0


def _pairs_share_scales(rows: Tensor) -> bool:
    if rows.shape[1] % (2 * Q2_0.block_bytes):
        return False
    slabs = map(_scales_of_pairs, rows.view(-1, 2 * Q2_0.block_bytes).split(_SLAB_BLOCKS))
    return all(((scales[:, 0] == scales[:, 1]) | is_zero.any(1)).all() for scales, is_zero in slabs)


def _from_q2_0(pairs: Tensor) -> tuple[Tensor, Tensor]:
    _, is_zero = _scales_of_pairs(pairs)
    halves = pairs.view(-1, 2, Q2_0.block_bytes)
    scale = torch.where(is_zero[:, :1], halves[:, 1, :2], halves[:, 0, :2])
    return scale, halves[:, :, 2:].masked_fill(is_zero[:, :, None], _FOUR_ZEROS).flatten(1)


_SCALES_AND_CODES: dict[TensorType, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    Q2_0: _from_q2_0,
    PTQ1_0: partial(_from_base_three, run=16),
    TQ1_0: partial(_from_base_three, run=32),
    TQ2_0: _from_tq2_0,
}
