"""Converts each ternary type, without loss, to the blocks that the operators read."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._tensor_table import PQ2_0, PTQ1_0, Q1_0, Q2_0, StoredTensor, TensorType

_SLAB_BLOCKS = 1 << 14
_FOUR_ZEROS = 0x55

# For each byte of Q1_0, its eight codes. For each of PTQ1_0, its five base-3 digits, with digit n in byte n.
_CODES_OF_BITS = torch.tensor(
    [sum((byte >> n & 1) << 2 * n + 1 for n in range(8)) for byte in range(256)], device="cpu"
).short()
_DIGITS = torch.tensor(
    [sum((byte * 3**n % 256 * 3 >> 8) << 8 * n for n in range(5)) for byte in range(256)], device="cpu"
)


def packed_weights(tensor: StoredTensor, device: torch.device) -> tuple[Tensor, int]:
    """The packed matrix and its group. It is always a copy: a map would follow the file's changes."""
    rows = torch.from_numpy(tensor.rows)
    if tensor.type == PQ2_0 or (tensor.type == Q2_0 and not _pairs_share_scales(rows)):
        return rows.to(device, copy=True), tensor.type.block_weights
    blocks = rows.view(-1, tensor.type.byte_count((PQ2_0.block_weights,)))
    packed = torch.empty(len(blocks), PQ2_0.block_bytes, dtype=torch.uint8, device=device)
    for target, slab in zip(packed.split(_SLAB_BLOCKS), blocks.split(_SLAB_BLOCKS), strict=True):
        target[:, :2], target[:, 2:] = _SCALES_AND_CODES[tensor.type](slab.to(device))
    return packed.view(len(rows), -1), PQ2_0.block_weights


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.to(indices.device).index_select(0, indices.int().flatten()).view(indices.shape)


def _from_q1_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return blocks[:, :2], _look_up(_CODES_OF_BITS, blocks[:, 2:]).view(torch.uint8)


def _from_ptq1_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Neighbouring bytes hold neighbouring weights, so digit n of four bytes makes one byte of codes."""
    digits = _look_up(_DIGITS, blocks[:, :26])
    pairs = digits[:, 0::2].add(digits[:, 1::2], alpha=4)
    fours = pairs[:, 0:12:2].add(pairs[:, 1:12:2], alpha=16).view(torch.uint8).view(-1, 6, 8)[:, :, :5]
    last = pairs.view(torch.uint8)[:, -8:-4]  # the last two bytes have four digits, and need two for a byte of codes
    runs = [fours[:, :4].mT.flatten(1), fours[:, 4:].mT.flatten(1), last[:, 0::2].add(last[:, 1::2], alpha=16)]
    return blocks[:, 26:], torch.cat(runs, dim=1)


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
    Q1_0: _from_q1_0,
    Q2_0: _from_q2_0,
    PTQ1_0: _from_ptq1_0,
}
