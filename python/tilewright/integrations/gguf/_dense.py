"""Turns tensors into plain ones."""

import gguf
import numpy as np
import torch
from torch import Tensor

from ...ops.hadamard import hadamard
from ...ops.ternary import pq2_dequantize
from ._repack import packed_weights
from ._rotation import Rotation
from ._tensor_table import StoredTensor

_SLAB_WEIGHTS = 1 << 21
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def dense_weights(tensor: StoredTensor, rotation: Rotation, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """`W @ H(signs * x)` is a GEMM with rows of `signs * H(row)`, so a dense tensor can absorb its rotation."""
    if tensor.type.name in _DTYPES and rotation.block is None:
        return _decode(tensor, tensor.rows).view(tensor.shape).to(device, dtype, copy=True)
    signs = None if rotation.signs is None else rotation.signs.to(device)
    result = torch.empty(len(tensor.rows), tensor.shape[-1], device=device, dtype=dtype or torch.float32)
    step = max(1, _SLAB_WEIGHTS // tensor.shape[-1])
    for start in range(0, len(result), step):
        slab = _decode(tensor, tensor.rows[start : start + step]).to(device, torch.float32)
        result[start : start + step] = slab if rotation.block is None else hadamard(slab, rotation.block, signs, True)
    return result.view(tensor.shape)


def _decode(tensor: StoredTensor, rows: np.ndarray) -> Tensor:
    if tensor.type.name in _DTYPES:
        return torch.from_numpy(rows).view(_DTYPES[tensor.type.name])
    if tensor.is_ternary:
        packed, group, bits = packed_weights(tensor._replace(rows=rows), torch.device("cpu"))
        return pq2_dequantize(packed, group=group, bits=bits)
    try:
        return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.type.name]))
    except NotImplementedError as error:
        raise ValueError(f"tensor {tensor.name} has type {tensor.type.name}, which gguf cannot decode") from error
