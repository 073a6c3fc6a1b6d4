"""Finds and opens the files of a model that is split over several."""

import os
import re
from pathlib import Path

from ._reader import MAX_ENTRIES, Reader

_NUMBERS = re.compile(r"(?<=-)\d{5}(?=-of-\d{5})")


def open_parts(path: str | os.PathLike[str]) -> list[Reader]:
    """From any one of them. The first holds the model's keys."""
    given, name = Reader(path), Path(path).name
    count = given.metadata.integer("split.count", 0, MAX_ENTRIES, 1)
    if count <= 1:
        return [given]
    if not _NUMBERS.search(name):
        raise ValueError(f"key split.count must be 1 unless the name ends as in -00001-of-{count:05}.gguf, got {count}")
    parts = [_open_part(Path(path).with_name(_NUMBERS.sub(f"{n + 1:05}", name)), n, count) for n in range(count)]

    names: set[str] = set()
    for part in parts:
        if repeated := names.intersection(part.stored):
            raise ValueError(f"tensor {min(repeated)} appears in two parts")
        names.update(part.stored)
    total = parts[0].metadata.integer("split.tensors.count", 0, MAX_ENTRIES, len(names))
    if len(names) != total:
        raise ValueError(f"the parts must hold the {total} tensors of key split.tensors.count, got {len(names)}")
    return parts


def _open_part(path: Path, number: int, count: int) -> Reader:
    if not path.is_file():
        raise ValueError(f"part {number + 1} of {count} is missing: there is no file {path}")
    try:
        part = Reader(path)
        part.metadata.one_of("split.no", [number])
        part.metadata.one_of("split.count", [count])
    except ValueError as error:
        raise ValueError(f"part {path.name}: {error}") from error
    return part
