"""Compiles, for further NVIDIA architectures, each file that takes other preprocessor branches there than in a build.

Usage: python -m tools.compile_further_architectures "8.0;9.0a" "8.9;10.0;12.0"
"""

import argparse
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from .build import ninja_file
from .build.embedding import with_includes
from .build.settings import BLACKWELLS, CSRC, ROOT, Architecture, parse_architectures, read_settings


def branches(text: str, architecture: Architecture) -> list[bool | int]:
    """How each test of the architecture comes out. One in any other form than these differs everywhere."""
    outcomes: list[bool | int] = []
    for use in re.findall(r"(?:defined\()?__CUDA_ARCH\w*(?: >= \d+)?|#if TILEWRIGHT_BLACKWELL", text):
        if least := re.fullmatch(r"__CUDA_ARCH__ >= (\d+)", use):
            outcomes.append(10 * architecture.number >= int(least[1]))
        elif use == "defined(__CUDA_ARCH_FEAT_SM90_ALL":
            outcomes.append(architecture.number == 90)
        elif use == "#if TILEWRIGHT_BLACKWELL":
            outcomes.append(architecture.number in BLACKWELLS)
        elif use != "defined(__CUDA_ARCH__":
            outcomes.append(architecture.number)
    return outcomes


def differs(source: Path, architecture: Architecture, built: list[Architecture]) -> bool:
    text = "".join(with_includes([source.relative_to(CSRC).as_posix()]).values())
    return source.stem.endswith("_sm100") or all(
        branches(text, architecture) != branches(text, other) for other in built
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=parse_architectures, help="those that a whole build has covered")
    parser.add_argument("further", type=parse_architectures)
    arguments, settings = parser.parse_args(), read_settings()
    for architecture in arguments.further:
        own = replace(settings, architectures=[architecture])
        edges = ninja_file.cuda_edges(own, [str(own.gpu_compiler)], ninja_file.common_flags(own))
        wanted = [
            edge
            for name, edge in edges.items()
            if differs(CSRC / name.removesuffix(".o"), architecture, arguments.built)
        ]
        print(f"{architecture}: {len(wanted)} of {len(edges)} files differ", flush=True)
        folder = ROOT / "build" / str(architecture)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file.RULES + "".join(wanted))
        subprocess.run(["ninja", "-C", folder, f"-j{settings.jobs}"], check=True)


if __name__ == "__main__":
    main()
