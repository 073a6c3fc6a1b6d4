"""Converts each ternary type, without loss, to the blocks that the operators read."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._tensor_table import PQ2_0, PTQ1_0, Q1_0, Q2_0, StoredTensor, TensorType

_SLAB_BLOCKS = 1 << 14  # 2 MiB as a byte for each weight
_FOUR_ZEROS = 0x55


def packed_weights(tensor: StoredTensor, device: torch.device) -> tuple[Tensor, int]:
    """The packed matrix and its group. Bytes that need no conversion are not copied, except to another device."""
    rows = torch.from_numpy(tensor.rows)
    if tensor.type == PQ2_0 or (tensor.type == Q2_0 and not _pairs_share_scales(rows)):
        return rows.to(device), tensor.type.block_weights
    blocks = rows.view(-1, tensor.type.byte_count((PQ2_0.block_weights,)))
    packed = torch.empty(len(blocks), PQ2_0.block_bytes, dtype=torch.uint8, device=device)
    for target, slab in zip(packed.split(_SLAB_BLOCKS), blocks.split(_SLAB_BLOCKS), strict=True):
        target[:, :2], target[:, 2:] = _SCALES_AND_CODES[tensor.type](slab.to(device))
    return packed.view(len(rows), -1), PQ2_0.block_weights


def _pack_codes(codes: Tensor) -> Tensor:
    """From a byte to two bits for each code. The shifts gather four bytes' low bits in the lowest byte."""
    words = codes.view(torch.int32)
    words = words | words >> 6
    return (words | words >> 12).to(torch.uint8)


def _from_q1_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    bits = blocks[:, 2:, None] >> torch.arange(8, dtype=torch.uint8, device=blocks.device) & 1
    return blocks[:, :2], _pack_codes(2 * bits.flatten(1))


def _from_ptq1_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    # A byte is a base-3 fraction of 256. A product that wraps drops its leading digits, and the next is then its third.
    runs = ((blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4))
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], dim=1)
    return blocks[:, 26:], _pack_codes((fractions.short() * 3 >> 8).to(torch.uint8))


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
