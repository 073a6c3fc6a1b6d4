"""Turns the headers that NVRTC compiles into string constants for csrc/runtime/nvrtc_compiler.cpp."""

import re
from pathlib import Path

from .dependencies import write_if_changed
from .settings import CSRC, ROOT

NVRTC_KERNELS = ["kernels/fp8/tile_kernel.cuh"]


def with_includes(names: list[str]) -> dict[str, str]:
    """The text of these headers, and of all of ours that they include, by name."""
    texts: dict[str, str] = {}
    for name in names:
        texts[name] = (CSRC / name).read_text(encoding="utf-8")
        texts |= with_includes(re.findall(r'^#include "(.+)"', texts[name], re.M))
    return texts


def write_headers() -> Path:
    """Returns the folder of embedded_headers.inc."""
    texts = with_includes(NVRTC_KERNELS)
    names = "".join(f'"{name}",\n' for name in texts)
    bodies = "".join(f'R"embedded({text})embedded",\n' for text in texts.values())
    source = f"const char* const kHeaderNames[] = {{\n{names}}};\nconst char* const kHeaderTexts[] = {{\n{bodies}}};\n"
    folder = ROOT / "build/generated"
    write_if_changed(folder / "embedded_headers.inc", source.encode())
    return folder
