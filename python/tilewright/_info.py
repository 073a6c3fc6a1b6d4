"""What a bug report needs to say about the build and the machine."""

import importlib
import json
import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from . import __version__

_PACKAGES = ("numpy", "triton", "transformers", "torch_geometric", "gguf")
# A list, since other variables may hold secrets.
_VARIABLES = (
    r"TILEWRIGHT_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|PYTORCH_\w*ALLOC_CONF|OMP_NUM_THREADS"
)


def host_module() -> Any:
    """The pybind11 module, which no operator needs."""
    return importlib.import_module("tilewright._host")


def _first_match(pattern: str, path: str) -> str:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return "not found"


def _build() -> dict[str, str]:
    host = host_module()
    facts = {"back end": f"{host.backend} {host.architectures}".strip()}
    with suppress(FileNotFoundError):
        facts |= json.loads(Path(__file__).with_name("_build.json").read_text())
    return facts


def _torch() -> str:
    if torch.version.hip:
        return f"{torch.__version__}, for HIP {torch.version.hip}"
    return f"{torch.__version__}, for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'the CPU'}"


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    chip = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name}, {chip}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"


def _gpus() -> dict[str, str]:
    try:
        return {f"GPU {index}": _gpu(index) for index in range(torch.cuda.device_count())} or {"GPU": "none"}
    except RuntimeError as error:  # a driver that does not start is what the report is for
        return {"GPU": f"unusable: {' '.join(str(error).split())}"}


def _packages() -> str:
    found = []
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found) or "none"


def report() -> str:
    processor = _first_match(r"model name\s*: (.*)", "/proc/cpuinfo")
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items()) if re.fullmatch(_VARIABLES, name)]
    facts = {
        "tilewright": f"{__version__}, in {Path(__file__).parent}",
        **_build(),
        "torch": _torch(),
        "Python": platform.python_version(),
        "system": platform.platform(),
        "CPU": f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        **_gpus(),
        "NVIDIA driver": _first_match(r"NVRM version:.*?\s(\d+\.[\d.]+)", "/proc/driver/nvidia/version"),
        "packages": _packages(),
        "variables": " ".join(variables) or "none",
    }
    return "\n".join(f"{name + ':':<15}{value}" for name, value in facts.items())
