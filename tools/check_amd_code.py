"""Fails if a HIP build's machine code holds a trap or spills registers, or lacks one of the architectures."""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory


def traps(disassembly: str) -> Iterator[str]:
    """The compiler puts one where the chip lacks what the source asks for, and does not warn."""
    for function, body in re.findall(r"^[0-9a-f]* ?<(\S+)>:\n((?:\t.*\n)*)", disassembly, re.M):
        if re.search(r"\bs_trap\b", body):
            yield f"{function} holds a trap"


def spills(notes: str) -> Iterator[str]:
    for kernel in notes.split("\n  - .")[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", kernel, re.M))
        for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
            if fields[field] != "0":
                yield f"{fields['name']} has a {field} of {fields[field]}"


def faults(library: Path, architectures: list[str], llvm: Path) -> Iterator[str]:
    with TemporaryDirectory() as folder:

        def run(tool: str, *arguments: str | Path) -> str:
            return subprocess.check_output([llvm / tool, *arguments], cwd=folder, text=True)

        run("llvm-objdump", "--offloading", shutil.copy(library, folder))  # writes each code object beside its input
        for architecture in architectures:
            objects = sorted(Path(folder).glob(f"*-{architecture}"))
            if not objects:
                yield f"{architecture}: the library holds no code for it"
            for path in objects:
                found = [*traps(run("llvm-objdump", "-d", path)), *spills(run("llvm-readelf", "--notes", path))]
                yield from (f"{architecture}: {fault}" for fault in found)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.check_amd_code", description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("architectures", nargs="+")
    parser.add_argument("--llvm", type=Path, required=True, help="the folder of llvm-objdump and llvm-readelf")
    args = parser.parse_args()
    found = list(faults(args.library, args.architectures, args.llvm))
    print("\n".join(found) or f"No trap and no spill on {', '.join(args.architectures)}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
