"""What to build, from the environment and the machine."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CSRC = ROOT / "csrc"
DEFAULT_ARCHITECTURES = "8.0+PTX;9.0a"
BYTES_PER_JOB = 3 * 2**30


@dataclass(frozen=True, order=True)
class Architecture:
    number: int  # 90 for compute capability 9.0
    ptx: bool

    def __str__(self) -> str:
        return f"sm_{self.number}{'a' if self.number == 90 else ''}{'+PTX' if self.ptx else ''}"


@dataclass(frozen=True)
class Settings:
    backend: str
    nvcc: str | None
    architectures: list[Architecture]
    families: list[str]
    jobs: int

    @property
    def has_hopper(self) -> bool:
        return any(architecture.number == 90 for architecture in self.architectures)

    def __str__(self) -> str:
        targets = f" for {', '.join(map(str, self.architectures))}" if self.architectures else ""
        return f"{self.backend} back end{targets}; families: {', '.join(self.families)}; jobs: {self.jobs}"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=f"{home}/bin" if home else None) or shutil.which(
        "nvcc", path="/usr/local/cuda/bin"
    )


def choose_backend(nvcc: str | None) -> str:
    backend = os.environ.get("TILEWRIGHT_BACKEND") or ("cuda" if nvcc else "cpu")
    if backend not in ("cpu", "cuda"):
        raise ValueError(f"TILEWRIGHT_BACKEND must be cpu or cuda, got {backend!r}")
    if backend == "cuda" and not nvcc:
        raise ValueError("TILEWRIGHT_BACKEND=cuda needs nvcc: put it on PATH or set CUDA_HOME")
    return backend


def visible_gpus() -> str:
    """Asks the driver, since the torch that builds may be a CPU wheel."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout if result.returncode == 0 else ""


def parse_architectures(text: str) -> list[Architecture]:
    """Reads a list such as "8.0+PTX;9.0a", leaving out chips older than the kernels support."""
    ptx: dict[int, bool] = {}
    for entry in re.findall(r"[^;,\s]+", text):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must hold entries like 8.0+PTX or 9.0a, got {entry!r}")
        number = int(match[1] + match[2])
        ptx[number] = ptx.get(number, False) or bool(match[3])
    return sorted(Architecture(number, wanted) for number, wanted in ptx.items() if number >= 80)


def choose_architectures() -> list[Architecture]:
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if not requested:
        return parse_architectures(visible_gpus()) or parse_architectures(DEFAULT_ARCHITECTURES)
    if architectures := parse_architectures(requested):
        return architectures
    raise ValueError(f"TORCH_CUDA_ARCH_LIST must name 8.0 or later, got {requested!r}")


def choose_families() -> list[str]:
    known = sorted(path.name for path in (CSRC / "kernels").iterdir() if path.is_dir())
    requested = re.findall(r"[^;,\s]+", os.environ.get("TILEWRIGHT_FAMILIES", "")) or known
    if not set(requested) <= set(known):
        raise ValueError(f"TILEWRIGHT_FAMILIES must be among {known}, got {requested}")
    return sorted(set(requested))


def choose_jobs() -> int:
    if requested := os.environ.get("MAX_JOBS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"MAX_JOBS must be a positive integer, got {requested!r}")
        return int(requested)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))


def read_settings() -> Settings:
    nvcc = find_nvcc()
    backend = choose_backend(nvcc)
    architectures = choose_architectures() if backend == "cuda" else []
    return Settings(backend, nvcc, architectures, choose_families(), choose_jobs())
