"""Writes GGUF files byte by byte, so that a test can break any rule of the format."""

import struct
from typing import NamedTuple

F32, F16, Q8_0, BF16, TQ1_0, TQ2_0, Q1_0, Q2_0, PQ2_0, PTQ1_0 = 0, 1, 8, 30, 34, 35, 41, 42, 142, 143
INT32, FLOAT32, BOOL, STRING, ARRAY = 5, 6, 7, 8, 9
_TYPES = {int: INT32, float: FLOAT32, bool: BOOL, str: STRING, list: ARRAY}
_FORMATS = {int: "i", float: "f", bool: "?"}


class Stored(NamedTuple):
    type_id: int
    shape: tuple
    data: bytes
    offset: int | None = None  # in the header, if not where the data is


def stored(type_id, shape, tensor):
    return Stored(type_id, tuple(shape), tensor.detach().contiguous().numpy().tobytes())


def encode(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", _TYPES[type(value[0])] if value else STRING, len(value)) + b"".join(
            map(encode, value)
        )
    return struct.pack("<" + _FORMATS[type(value)], value)


def padded(data):
    return data + bytes(-len(data) % 32)


def file_bytes(metadata, tensors):
    """A value of None leaves its key out, and bytes stand for the value's type and contents."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    header, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))], 0
    for key, value in metadata.items():
        typed = value if isinstance(value, bytes) else struct.pack("<I", _TYPES[type(value)]) + encode(value)
        header += [encode(key), typed]
    for name, (type_id, shape, data, claimed) in tensors.items():
        position = offset if claimed is None else claimed
        header += [encode(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, position)]
        offset += len(padded(data))
    return padded(b"".join(header)) + b"".join(padded(tensor.data) for tensor in tensors.values())


def write(path, metadata, tensors):
    path.write_bytes(file_bytes(metadata, tensors))
    return path


def rotation_keys(block, names, signs=None, **others):
    """`signs` is a list of vectors."""
    keys = {
        "version": 1,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signs else "identity",
        "weight_names": names,
    }
    if signs:
        keys["sign_widths"] = [len(vector) for vector in signs]
        keys["sign_values"] = [int(sign) for vector in signs for sign in vector]
    return {f"prism.hadamard.{key}": value for key, value in (keys | others).items()}
