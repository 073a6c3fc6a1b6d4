"""What to build, from the environment and the machine."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CSRC = ROOT / "csrc"
DEFAULT_ARCHITECTURES = "8.0+PTX;9.0a"
DEFAULT_AMD_ARCHITECTURES = ["gfx90a", "gfx942", "gfx950", "gfx1100"]
BLACKWELLS = (100, 103)  # the architectures that have tcgen05
NEEDED_FAMILIES = {"fp8": ["gemm", "mxfp8"], "moe": ["fp8", "gemm", "graph", "mxfp8"], "ternary": ["gemm"]}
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
    gpu_compiler: str | None
    architectures: list[Architecture]
    amd_architectures: list[str]
    families: list[str]
    jobs: int

    @property
    def has_hopper(self) -> bool:
        return any(architecture.number == 90 for architecture in self.architectures)

    @property
    def blackwells(self) -> list[int]:
        return [architecture.number for architecture in self.architectures if architecture.number in BLACKWELLS]

    @property
    def targets(self) -> list[str]:
        return [*map(str, self.architectures), *self.amd_architectures]

    def __str__(self) -> str:
        targets = f" for {', '.join(self.targets)}" if self.targets else ""
        return f"{self.backend} back end{targets}; families: {', '.join(self.families)}; jobs: {self.jobs}"


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def find_compiler(name: str, home_variable: str, usual_home: str) -> str | None:
    home = os.environ.get(home_variable)
    return shutil.which(name, path=f"{home}/bin" if home else None) or shutil.which(name, path=f"{usual_home}/bin")


def find_nvcc() -> str | None:
    return find_compiler("nvcc", "CUDA_HOME", "/usr/local/cuda")


def find_hipcc() -> str | None:
    return find_compiler("hipcc", "ROCM_PATH", "/opt/rocm")


def choose_backend() -> tuple[str, str | None]:
    """The back end, and its compiler."""
    compilers = {"cuda": find_nvcc(), "hip": find_hipcc(), "cpu": None}
    backend = os.environ.get("TILEWRIGHT_BACKEND") or next((name for name in compilers if compilers[name]), "cpu")
    if backend not in compilers:
        raise ValueError(f"TILEWRIGHT_BACKEND must be cpu, cuda or hip, got {backend!r}")
    if backend != "cpu" and not compilers[backend]:
        compiler, variable = ("nvcc", "CUDA_HOME") if backend == "cuda" else ("hipcc", "ROCM_PATH")
        raise ValueError(f"TILEWRIGHT_BACKEND={backend} needs {compiler}: put it on PATH or set {variable}")
    return backend, compilers[backend]


def ask_driver(program: str, *arguments: str) -> str:
    """The torch that builds may be a CPU wheel, which sees no GPU."""
    if not shutil.which(program):
        return ""
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return result.stdout if result.returncode == 0 else ""


def listed(text: str) -> list[str]:
    return re.findall(r"[^;,\s]+", text)


def parse_architectures(text: str) -> list[Architecture]:
    """Reads a list such as "8.0+PTX;9.0a", leaving out chips older than the kernels support."""
    ptx: dict[int, bool] = {}
    for entry in listed(text):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must hold entries like 8.0+PTX or 9.0a, got {entry!r}")
        number = int(match[1] + match[2])
        ptx[number] = ptx.get(number, False) or bool(match[3])
    return sorted(Architecture(number, wanted) for number, wanted in ptx.items() if number >= 80)


def choose_architectures() -> list[Architecture]:
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if not requested:
        visible = ask_driver("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        return parse_architectures(visible) or parse_architectures(DEFAULT_ARCHITECTURES)
    if architectures := parse_architectures(requested):
        return architectures
    raise ValueError(f"TORCH_CUDA_ARCH_LIST must name 8.0 or later, got {requested!r}")


def choose_amd_architectures(hipcc: str) -> list[str]:
    requested = listed(os.environ.get("PYTORCH_ROCM_ARCH", ""))
    for entry in requested:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", entry):
            raise ValueError(f"PYTORCH_ROCM_ARCH must hold entries like gfx942, got {entry!r}")
    enumerator = str(Path(hipcc).with_name("rocm_agent_enumerator"))
    wanted = requested or [name for name in listed(ask_driver(enumerator)) if name != "gfx000"]  # which is the CPU
    return list(dict.fromkeys(wanted or DEFAULT_AMD_ARCHITECTURES))


def choose_families() -> list[str]:
    known = sorted(path.name for path in (CSRC / "ops").iterdir() if path.is_dir())
    requested = listed(os.environ.get("TILEWRIGHT_FAMILIES", "")) or known
    if not set(requested) <= set(known):
        raise ValueError(f"TILEWRIGHT_FAMILIES must be among {known}, got {requested}")
    return sorted({*requested, *(needed for family in requested for needed in NEEDED_FAMILIES.get(family, []))})


def choose_jobs() -> int:
    if requested := os.environ.get("MAX_JOBS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"MAX_JOBS must be a positive integer, got {requested!r}")
        return int(requested)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))


def read_settings() -> Settings:
    backend, compiler = choose_backend()
    architectures = choose_architectures() if backend == "cuda" else []
    amd_architectures = choose_amd_architectures(str(compiler)) if backend == "hip" else []
    return Settings(backend, compiler, architectures, amd_architectures, choose_families(), choose_jobs())
