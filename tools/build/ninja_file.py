"""Writes the ninja file that builds libtilewright.so and the pybind11 module."""

import shlex
import sysconfig
from pathlib import Path

from . import dependencies, embedding, hipify
from .settings import CSRC, Settings, host_compiler

LIBRARY = "libtilewright.so"
MODULE = "_host" + sysconfig.get_config_var("EXT_SUFFIX")
OLDEST_TORCH = (2, 11)
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
SHARED_WITH_MODULE = ["runtime/nvrtc_compiler.cpp.o", "runtime/nvrtc_cache.cpp.o"]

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


def host_sources() -> list[Path]:
    return sorted(path for path in CSRC.rglob("*.cpp") if path.parent != CSRC / "python")


def gpu_sources(families: list[str]) -> list[Path]:
    own = [name if name == "gemm" else f"kernels/{name}" for name in families]
    return sorted(path for folder in ["runtime", "kernels/common", *own] for path in (CSRC / folder).rglob("*.cu"))


def own_flags(source: Path, settings: Settings) -> list[str]:
    """Tells the files of csrc/ops/<family>/ whether their GPU kernels are in the build."""
    if source.is_relative_to(CSRC / "python"):
        return ["-DTILEWRIGHT_GPU_KERNELS=0", "-isystem", sysconfig.get_path("include")]
    built = settings.backend != "cpu" and source.parent.name in settings.families
    return [f"-DTILEWRIGHT_GPU_KERNELS={built:d}"] if source.is_relative_to(CSRC / "ops") else []


def code_generation(source: Path, settings: Settings) -> list[str]:
    """Empty for a file whose chips the build leaves out."""
    for suffix, chips in (("_sm90", [90] * settings.has_hopper), ("_sm100", settings.blackwells)):
        if source.stem.endswith(suffix):
            return [f"-gencode=arch=compute_{chip}a,code=sm_{chip}a" for chip in chips]
    return [
        f"-gencode=arch=compute_{architecture.number},code={kind}_{architecture.number}"
        for architecture in settings.architectures
        for kind in (["sm", "compute"] if architecture.ptx else ["sm"])
    ]


def edge(output: str, rule: str, inputs: list[Path] | list[str], **variables: list[str]) -> str:
    lines = [f"build {escape(output)}: {rule} {' '.join(map(escape, inputs))}"]
    lines += [f"  {name} = {command(words)}" for name, words in variables.items()]
    return "\n".join(lines) + "\n"


def object_of(source: Path) -> str:
    return f"{source.relative_to(CSRC)}.o"


def common_flags(settings: Settings) -> list[str]:
    common = ["-std=c++20", "-O3", "-DNDEBUG", f"-DTILEWRIGHT_HOPPER={settings.has_hopper:d}"]
    common.append(f"-DTILEWRIGHT_BLACKWELL={sum(1 << chip % 10 for chip in settings.blackwells)}")
    return common + [f"-DTILEWRIGHT_{name.upper()}={settings.backend == name:d}" for name in ("cuda", "hip")]


def cuda_edges(settings: Settings, nvcc: list[str], common: list[str]) -> dict[str, str]:
    device = [*nvcc, *common, f"-I{CSRC}", "--expt-relaxed-constexpr", "-Xcompiler", ",".join(HOST_FLAGS)]
    device += ["-isystem", str(dependencies.cutlass_headers())]
    return {
        object_of(source): edge(
            object_of(source), "compile", [source], compiler=device + code_generation(source, settings)
        )
        for source in gpu_sources(settings.families)
        if code_generation(source, settings)
    }


def hip_edges(settings: Settings, common: list[str]) -> dict[str, str]:
    device = [str(settings.gpu_compiler), *common, f"-I{hipify.FOLDER}", *HOST_FLAGS, "-Wextra"]
    device.append("-ffp-contract=off")  # every kernel must form the same fused multiply-adds: those spelled out
    device += [f"--offload-arch={name}" for name in settings.amd_architectures]
    translations = hipify.translate(list(filter(hipify.is_portable, gpu_sources(settings.families))))
    return {
        object_of(source): edge(object_of(source), "compile", [translation], compiler=device)
        for source, translation in translations.items()
    }


def render(settings: Settings) -> str:
    common = common_flags(settings)
    cxx = host_compiler()
    host = [*cxx, *common, f"-I{CSRC}", *HOST_FLAGS, "-Wextra", "-isystem", str(dependencies.host_headers())]
    host.append("-fno-trapping-math")  # lets loops with a choice between floats be vectorised; changes no result
    host.append("-fno-plt")  # an operator makes a hundred calls into torch, for its tensors' sizes and types
    host.append(f"-DTORCH_TARGET_VERSION={OLDEST_TORCH[0] << 56 | OLDEST_TORCH[1] << 48:#x}ULL")
    host.append(f"-I{embedding.write_headers()}")
    compiled = {
        object_of(source): edge(object_of(source), "compile", [source], compiler=host + own_flags(source, settings))
        for source in host_sources()
    }

    linker, libraries = cxx, [f"-L{dependencies.torch_libraries()}", "-ltorch_cpu", "-ldl"]
    if settings.backend == "cuda":
        linker = [str(settings.gpu_compiler), "-ccbin", cxx[-1]]
        compiled |= cuda_edges(settings, linker, common)
    elif settings.backend == "hip":
        compiled |= hip_edges(settings, common)
        # A stream belongs to one copy of the runtime. torch's comes first, if it has its own.
        rocm_libraries = Path(str(settings.gpu_compiler)).resolve().parents[1] / "lib"
        libraries += [f"-L{rocm_libraries}", "-Xlinker", f"-rpath={rocm_libraries}", "-lamdhip64"]

    # nvcc links its runtime statically. --exclude-libs keeps that copy apart from the one torch loads.
    linker = [*linker, "-shared", "-Xlinker", "--exclude-libs=ALL", "-Xlinker", "-zdefs"]
    edges = [*compiled.values(), edge(LIBRARY, "link", list(compiled), linker=linker, libraries=libraries)]

    # No operator runs in the module, and optimising pybind11's templates would double the time to compile it.
    module = [*host, "-Og", "-isystem", sysconfig.get_path("include")]
    module.append(f'-DTILEWRIGHT_ARCHITECTURES="{" ".join(settings.targets)}"')
    objects = list(SHARED_WITH_MODULE)
    for source in sorted((CSRC / "python").glob("*.cpp")):
        objects.append(f"{MODULE}.objects/{source.name}.o")
        edges.append(edge(objects[-1], "compile", [source], compiler=module))
    edges.append(edge(MODULE, "link", objects, linker=[*cxx, "-shared"], libraries=["-ldl"]))
    return RULES + "".join(edges)
