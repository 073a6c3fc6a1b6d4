"""Puts the dependencies' headers at fixed paths.

pip installs build requirements into a new temporary folder each time. Compiling against those paths would
make every install a full build, so the headers are mirrored, and a file is rewritten only when it differs.
"""

import os
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from .settings import ROOT

# Mirroring nothing else keeps the library on the stable ABI: any other torch header fails to compile.
STABLE_TORCH_HEADERS = ["torch/csrc/stable", "torch/headeronly", "torch/csrc/inductor/aoti_torch"]


def installed(package: str, path: str) -> Path:
    try:
        return Path(str(distribution(package).locate_file(path)))
    except PackageNotFoundError:
        raise ValueError(f"the build needs {package}: see [build-system] in pyproject.toml") from None


def write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def mirror(source: Path, destination: Path) -> None:
    for path in source.rglob("*"):
        if path.is_file():
            write_if_changed(destination / path.relative_to(source), path.read_bytes())


def host_headers() -> Path:
    include = ROOT / "build/include"
    for folder in STABLE_TORCH_HEADERS:
        mirror(installed("torch", f"torch/include/{folder}"), include / folder)
    mirror(installed("pybind11", "pybind11/include"), include)
    return include


def cutlass_headers() -> Path:
    if checkout := os.environ.get("TILEWRIGHT_CUTLASS_DIR"):
        include = Path(checkout).resolve() / "include"
        if not (include / "cute").is_dir():
            raise ValueError(f"TILEWRIGHT_CUTLASS_DIR must hold include/cute, got {checkout!r}")
        return include
    include = ROOT / "third_party/cutlass/include"
    mirror(installed("nvidia-cutlass", "cutlass_library/source/include"), include)
    return include


def torch_libraries() -> Path:
    return installed("torch", "torch/lib")
