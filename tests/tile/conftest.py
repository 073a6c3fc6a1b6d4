"""Builds the tile types' test kernels, for each emulated AMD chip and for this machine's GPU."""

import ctypes
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.emulation.build import CHIPS, chip_flags
from tests.emulation.build import HERE as EMULATION
from tools.build.settings import CSRC, ROOT, find_nvcc

HERE, CUTLASS = Path(__file__).parent, ROOT / "third_party/cutlass/include"


class TensorView(ctypes.Structure):
    """The kernels here name their dtypes themselves."""

    _fields_ = [("data", ctypes.c_void_p), ("dtype", ctypes.c_int), ("sizes_and_strides", 6 * ctypes.c_int64)]

    @classmethod
    def of(cls, tensor):
        stack = tensor if tensor.dim() == 3 else tensor[None]
        layer, row, col = (stride * stack.itemsize for stride in stack.stride())
        return cls(stack.data_ptr(), 0, (*stack.shape[1:], row, col, len(stack), layer))


class Kernels:
    def __init__(self, library, device):
        self.library, self.device = ctypes.CDLL(str(library)), device

    def run(self, name, a, out, b=None):
        views = (3 * TensorView)(*map(TensorView.of, (a, a if b is None else b, out)))
        assert getattr(self.library, name)(views) == 0


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """For a chip's name, or a compute capability such as 90."""

    @cache
    def library(target):
        out = tmp_path_factory.mktemp("tile") / f"{target}.so"
        if target in CHIPS:
            command = [*shlex.split(os.environ.get("CXX", "c++")), *chip_flags(target), EMULATION / "threads.cpp"]
        elif find_nvcc() and CUTLASS.is_dir():
            chip = "90a" if target == 90 else target
            command = [
                find_nvcc(),
                "-std=c++20",
                f"-I{CSRC}",
                "-isystem",
                CUTLASS,
                "--expt-relaxed-constexpr",
                "-Xcompiler=-fPIC",
            ]
            command += [f"-gencode=arch=compute_{chip},code=sm_{chip}", *[HERE / "hopper.cu"] * (target == 90)]
        else:
            pytest.skip("needs nvcc, and the CUTLASS headers that a CUDA build leaves")
        subprocess.run([*command, HERE / "portable.cu", "-shared", "-o", out], check=True)
        return out

    return library


def on_this_gpu(build, needed=None):
    if not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    major, minor = torch.cuda.get_device_capability()
    if needed not in (None, 10 * major + minor):
        pytest.skip(f"needs sm_{needed}")
    return Kernels(build(10 * major + minor), "cuda")


@pytest.fixture(params=[*CHIPS, "cuda"])
def kernels(request, build):
    return on_this_gpu(build) if request.param == "cuda" else Kernels(build(request.param), "cpu")


@pytest.fixture(params=["cuda"])
def hopper_kernels(build):
    return on_this_gpu(build, 90)
