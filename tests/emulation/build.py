"""Compiles the operators and the portable kernels as plain C++, into a library for each emulated AMD chip."""

import fcntl
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from tools.build.hipify import is_portable
from tools.build.ninja_file import RULES, edge, object_of
from tools.build.settings import CSRC, ROOT, choose_jobs

HERE, FOLDER, TORCH = Path(__file__).parent, ROOT / "build/emulation", Path(torch.__file__).parent
# Each chip's lanes, and the macro of its generation.
CHIPS = {"gfx942": (64, "__GFX9__"), "gfx1100": (32, "__GFX11__")}
HOST = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DTILEWRIGHT_HIP=1", "-DTILEWRIGHT_HOPPER=0"]
HOST += ["-DTILEWRIGHT_BLACKWELL=0", "-DTILEWRIGHT_GPU_KERNELS=1"]
HOST += [f"-I{folder}" for folder in (HERE, HERE / "include", CSRC, TORCH / "include")]


def chip_flags(chip):
    lanes, generation = CHIPS[chip]
    flags = [*HOST, "-xc++", "-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-D__HIP__", "-Wno-psabi"]
    flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    return [*flags, f"-D__{chip}__", f"-D{generation}", f"-DEMULATED_LANES={lanes}", f'-DEMULATED_NAMESPACE="{chip}"']


def build():
    """Returns the libraries. Each puts its operators in torch.ops.<chip>."""
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    portable = [
        source for source in sorted(CSRC.rglob("*.cu")) if is_portable(source) and source.parent.name != "runtime"
    ]
    operators = {object_of(source): source for source in sorted(CSRC.glob("ops/*/*.cpp"))}
    edges = [edge(name, "compile", [source], compiler=cxx + HOST) for name, source in operators.items()]
    for chip in CHIPS:
        kernels = {f"{chip}/{object_of(source)}": source for source in portable}
        kernels[f"{chip}/threads.o"] = HERE / "threads.cpp"
        edges += [edge(name, "compile", [source], compiler=cxx + chip_flags(chip)) for name, source in kernels.items()]
        libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-ldl", "-Wl,-zdefs"]
        edges.append(edge(f"{chip}.so", "link", [*operators, *kernels], linker=[*cxx, "-shared"], libraries=libraries))

    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel workers share the folder
        (FOLDER / "build.ninja").write_text(RULES + "".join(edges))
        subprocess.run([sys.executable, "-m", "ninja", "-C", FOLDER, f"-j{choose_jobs()}"], check=True)
    return [FOLDER / f"{chip}.so" for chip in CHIPS]
