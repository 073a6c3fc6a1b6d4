"""The check of AMD's machine code, on kernels that must fail it. .ci/run provides the toolchain."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tools.build.settings import find_hipcc
from tools.check_amd_code import faults

LLVM_OBJDUMP = shutil.which("llvm-objdump-22")
pytestmark = pytest.mark.skipif(not (find_hipcc() and LLVM_OBJDUMP), reason="needs hipcc and LLVM 22")

SOURCE = """
#include <hip/hip_runtime.h>
extern "C" __global__ void clean(float* x) { x[threadIdx.x] *= 2; }
extern "C" __global__ void trapping(float* x) { if (x[threadIdx.x] < 0) __builtin_trap(); }
extern "C" __global__ __launch_bounds__(1024) void spilling(volatile float* x) {
  float held[200];
#pragma unroll
  for (int index = 0; index < 200; ++index) held[index] = x[threadIdx.x + index];
#pragma unroll
  for (int index = 0; index < 200; ++index) x[threadIdx.x + index] = held[199 - index];
}
"""


def test_traps_spills_and_missing_targets_are_found(tmp_path):
    (tmp_path / "kernels.hip").write_text(SOURCE)
    subprocess.run([find_hipcc(), "-O3", "--offload-arch=gfx942", "-c", "kernels.hip"], cwd=tmp_path, check=True)
    found = list(faults(tmp_path / "kernels.o", ["gfx942", "gfx90a"], Path(LLVM_OBJDUMP).resolve().parent))
    assert [fault.split(" of ")[0] for fault in found] == [
        "gfx942: trapping holds a trap",
        "gfx942: spilling has a vgpr_spill_count",
        "gfx942: spilling has a private_segment_fixed_size",
        "gfx90a: the library holds no code for it",
    ]
