"""Writes the ninja file that builds libtilewright.so and the pybind11 module."""

import os
import shlex
import sysconfig
from pathlib import Path

from . import dependencies, embedding
from .settings import CSRC, Settings

LIBRARY = "libtilewright.so"
MODULE = "_host" + sysconfig.get_config_var("EXT_SUFFIX")
OLDEST_TORCH = (2, 11)
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
SHARED_WITH_MODULE = ["runtime/nvrtc.cpp.o", "runtime/nvrtc_cache.cpp.o"]

RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $in
rule link
  command = $linker $in -o $out $libraries
  description = link $out
"""


def command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def escape(path: Path | str) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def library_sources(settings: Settings) -> list[Path]:
    sources = [path for pattern in ("ops/*.cpp", "runtime/*.cpp", "kernels/*/*.cpp") for path in CSRC.glob(pattern)]
    if settings.backend == "cuda":
        folders = [CSRC / "runtime", *(CSRC / "kernels" / family for family in settings.families)]
        kernels = [path for folder in folders for path in folder.glob("*.cu")]
        sources += [path for path in kernels if settings.has_hopper or not path.stem.endswith("_sm90")]
    return sorted(sources)


def family_flags(source: Path, settings: Settings) -> list[str]:
    """Tells csrc/ops/<family>.cpp and <family>_*.cpp whether their GPU kernels are in the build."""
    built = settings.backend == "cuda" and source.stem.split("_")[0] in settings.families
    return [f"-DTILEWRIGHT_GPU_KERNELS={built:d}"] if source.parent.name == "ops" else []


def code_generation(source: Path, settings: Settings) -> list[str]:
    if source.stem.endswith("_sm90"):
        return ["-gencode=arch=compute_90a,code=sm_90a"]
    return [
        f"-gencode=arch=compute_{architecture.number},code={kind}_{architecture.number}"
        for architecture in settings.architectures
        for kind in (["sm", "compute"] if architecture.ptx else ["sm"])
    ]


def edge(output: str, rule: str, inputs: list[Path] | list[str], **variables: list[str]) -> str:
    lines = [f"build {escape(output)}: {rule} {' '.join(map(escape, inputs))}"]
    lines += [f"  {name} = {command(words)}" for name, words in variables.items()]
    return "\n".join(lines) + "\n"


def render(settings: Settings) -> str:
    cuda = settings.backend == "cuda"
    common = ["-std=c++20", "-O3", "-DNDEBUG", f"-I{CSRC}", f"-DTILEWRIGHT_CUDA={cuda:d}"]
    common.append(f"-DTILEWRIGHT_HOPPER={settings.has_hopper:d}")
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    host = [*cxx, *common, *HOST_FLAGS, "-Wextra", "-isystem", str(dependencies.host_headers())]
    host.append("-fno-trapping-math")  # lets loops with a choice between floats be vectorised; changes no result
    host.append(f"-DTORCH_TARGET_VERSION={OLDEST_TORCH[0] << 56 | OLDEST_TORCH[1] << 48:#x}ULL")
    host.append(f"-I{embedding.write_headers()}")
    nvcc = [str(settings.nvcc), "-ccbin", cxx[-1]]
    device = [*nvcc, *common, "--expt-relaxed-constexpr", "-Xcompiler", ",".join(HOST_FLAGS)]
    if cuda:
        device += ["-isystem", str(dependencies.cutlass_headers())]

    edges, objects = [], []
    for source in library_sources(settings):
        objects.append(f"{source.relative_to(CSRC)}.o")
        compiler = device + code_generation(source, settings) if source.suffix == ".cu" else host
        edges.append(edge(objects[-1], "compile", [source], compiler=compiler + family_flags(source, settings)))

    # nvcc links its runtime statically. --exclude-libs keeps that copy apart from the one torch loads.
    linker = [*(nvcc if cuda else cxx), "-shared", "-Xlinker", "--exclude-libs=ALL", "-Xlinker", "-zdefs"]
    libraries = [f"-L{dependencies.torch_libraries()}", "-ltorch_cpu", "-ldl"]
    edges.append(edge(LIBRARY, "link", objects, linker=linker, libraries=libraries))

    module = [*host, "-isystem", sysconfig.get_path("include")]
    module.append(f'-DTILEWRIGHT_ARCHITECTURES="{" ".join(map(str, settings.architectures))}"')
    objects = [name for name in objects if name in SHARED_WITH_MODULE]
    for source in sorted((CSRC / "python").glob("*.cpp")):
        objects.append(f"{MODULE}.objects/{source.name}.o")
        edges.append(edge(objects[-1], "compile", [source], compiler=module))
    edges.append(edge(MODULE, "link", objects, linker=[*cxx, "-shared"], libraries=["-ldl"]))
    return RULES + "".join(edges)
