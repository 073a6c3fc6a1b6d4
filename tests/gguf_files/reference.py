"""The formats and the rotation, from their definitions. Nothing here calls tilewright."""

import struct

import torch


def half(data):
    return struct.unpack("<e", data)[0]


def two_bit_block(block):
    return [((byte >> shift & 3) - 1) * half(block[:2]) for byte in block[2:] for shift in (0, 2, 4, 6)]


def one_bit_block(block):
    return [(1 if byte >> bit & 1 else -1) * half(block[:2]) for byte in block[2:] for bit in range(8)]


def base_three_block(block):
    weights = [None] * 128
    for b, byte in enumerate(block[:26]):
        for n in range(5 if b < 24 else 4):
            index = b + 16 * n if b < 16 else 64 + b + 8 * n if b < 24 else 96 + b + 2 * n
            weights[index] = ((byte * 3**n % 256 * 3 >> 8) - 1) * half(block[26:])
    return weights


def eight_bit_block(block):
    return [code * half(block[:2]) for code in struct.unpack("32b", block[2:])]


def decode(data, block_bytes, decode_block):
    blocks = (data[start : start + block_bytes] for start in range(0, len(data), block_bytes))
    return torch.tensor([weight for block in blocks for weight in decode_block(block)], dtype=torch.float64)


def random_ternary(rows, width, group=128, scale=0.1):
    """Packed bytes, and the float64 matrix that they mean."""
    codes = torch.randint(3, (rows, width // group, group))
    scales = (scale * (0.5 + torch.rand(rows, width // group, 1))).half()
    code_bytes = (codes.unflatten(2, (-1, 4)) * torch.tensor([1, 4, 16, 64])).sum(3).to(torch.uint8)
    return torch.cat([scales.view(torch.uint8), code_bytes], 2).flatten(1), ((codes - 1) * scales.double()).flatten(1)


def random_signs(width):
    return 2 * torch.randint(2, (width,)) - 1


def rotation_matrix(block, signs):
    """R, such that R @ x is H(signs * x). Weights W that are stored rotated act as W @ R."""
    sylvester = torch.ones(1, 1, dtype=torch.float64)
    while len(sylvester) < block:
        sylvester = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), sylvester)
    return torch.block_diag(*[sylvester / block**0.5] * (len(signs) // block)) * signs
