"""Parses a GGUF header, trusting none of its counts. The gguf package's reader does the walking."""

import codecs
import mmap
import os
import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from ._metadata import Metadata
from ._tensor_table import TensorEntry, locate_tensors

# A large file could hold counts that take minutes and gigabytes to parse. Real headers are far below these.
MAX_HEADER_BYTES = 1 << 28
MAX_ENTRIES = 1 << 14  # keys, and tensors
MAX_ARRAY_ITEMS = 1 << 22  # of all arrays together
MAX_NAME_BYTES = 1 << 10

_LENGTH = struct.Struct("<Q")
_SHORTEST_HEADER, _SHORTEST_KEY, _SHORTEST_TENSOR_INFO = 24, 13, 24


# What a failed download leaves, or the wrong one, by its first bytes in lower case.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the file itself with `git lfs pull`",
    b"<": "an HTML or XML page: download the file itself, not the page about it",
    b"{": "JSON text, such as a server's error message",
    b"pk\x03\x04": "a ZIP archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive: unpack it",
}


def _check_magic(path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as file:
        start = file.read(256)
    if not b"GGUF".startswith(start[:4]):
        text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
        kinds = [kind for magic, kind in _OTHER_FILES.items() if text.startswith(magic)]
        if start[8:10] == b'{"':
            kinds = ["a safetensors file"]
        raise ValueError(
            f"the file must start with the magic bytes GGUF, got {kinds[0] if kinds else repr(start[:16])}"
        )


class Reader(GGUFReader):
    """Gives `metadata` and `stored`, the tensors by name, in place of the base class's `fields` and `tensors`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        _check_magic(path)
        self._size = os.path.getsize(path)
        self._require(_SHORTEST_HEADER)
        self._array_items = 0
        self.metadata = Metadata()
        super().__init__(path, "c")  # copy on write: torch has no read-only tensors, and the file must not change

    def release_pages(self) -> None:
        """What has been read of the map would go on counting as the process's memory."""
        self.data.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]

    def _require(self, end: int) -> None:
        if end > self._size:
            raise ValueError(f"the file is truncated: its header needs {end} bytes or more, and it has {self._size}")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"the header must have at most {MAX_HEADER_BYTES} bytes, and needs {end} or more")

    def _check_count(self, what: str, count: int, offset: int, bytes_each: int, limit: int) -> None:
        if offset + count * bytes_each > self._size:
            raise ValueError(f"the file is truncated or corrupt: its {self._size} bytes cannot hold {count} {what}")
        if count > limit:
            raise ValueError(f"there can be at most {limit} {what}, got {count}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _name_at(self, offset: int) -> str:
        self._check_count("bytes of a name", int(self._get(offset, np.uint64)[0]), offset + 8, 1, MAX_NAME_BYTES)
        name = self._get_str(offset)[1].tobytes().decode(errors="surrogateescape")
        if not name.isprintable():  # names go into messages
            raise ValueError(f"the name at byte {offset} must be printable UTF-8, got {name!a}")
        return name

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("the file must be little-endian, got big-endian")
        self._check_count("keys", int(count), offs, _SHORTEST_KEY, MAX_ENTRIES)
        for _ in range(count):
            key = self._name_at(offs)
            if key in self.fields:
                raise ValueError(f"key {key} appears twice")
            try:
                offs = super()._build_fields(offs, 1)
            except ValueError as error:
                raise ValueError(f"key {key}: {error}") from error
            self.metadata[key] = _value(self.fields[key])
        # The base class takes any power of two, but tensors that are mapped must be aligned for their dtype.
        self.metadata.one_of("general.alignment", [2**power for power in range(3, 17)], None)
        return offs

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """An array is one part here. The base class makes one or two for each item, which takes it many seconds."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("an array must hold numbers or strings, got nested arrays")
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        dtype = np.dtype(self.gguf_scalar_to_np.get(item_type, np.uint64))  # a string is at least its length
        self._check_count("array items", count, start, dtype.itemsize, MAX_ARRAY_ITEMS)
        self._array_items += count
        self._check_count("array items in all", self._array_items, 0, 0, MAX_ARRAY_ITEMS)
        if item_type == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items, end = self._get(start, dtype, count).tolist(), start + count * dtype.itemsize
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + _LENGTH.size
            self._require(start)
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            self._require(offset)
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        self._check_count("tensors", int(count), offs, _SHORTEST_TENSOR_INFO, MAX_ENTRIES)
        return super()._build_tensor_info(offs, count)

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        name = self._name_at(orig_offs)
        rank = self._get(orig_offs + _LENGTH.size + len(name.encode()), np.uint32)[0]
        if rank > 4:
            raise ValueError(f"tensor {name} must have at most 4 dimensions, got {rank}")
        return super()._get_tensor_info_field(orig_offs)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        entries = []
        for field in fields:
            *_, sizes, type_id, offset = field.parts
            entries.append(TensorEntry(field.name, tuple(sizes[::-1].tolist()), int(type_id[0]), int(offset[0])))
        self.stored = locate_tensors(entries, np.asarray(self.data)[int(start_offs) :], int(self.alignment))


def _value(field: ReaderField) -> Any:
    last = field.parts[-1]
    if field.types[0] == GGUFValueType.ARRAY:
        return last
    return last.tobytes().decode(errors="replace") if field.types[0] == GGUFValueType.STRING else last.item()
