"""Fails unless two builds of libtilewright.so hold the same machine code, whatever its functions are called.

A move or a rename that passes needs no new timing. Otherwise the output names the kernels to time.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Function:
    architecture: str
    encoding: str
    name: str = field(compare=False)

    @property
    def instructions(self) -> int:
        return len(self.encoding) // 32


def functions(listing: str) -> Iterator[Function]:
    """Reads the output of `cuobjdump -sass`. The encodings hold the control codes too, which the mnemonics omit."""
    for architecture, module in re.findall(r"code for (sm_\w+)\n(.*?)(?=code for sm_|\Z)", listing, re.S):
        for name, body in re.findall(r"Function : (\S+)\n(.*?)(?=Function : |\Z)", module, re.S):
            yield Function(architecture, "".join(re.findall(r"/\* 0x([0-9a-f]{16}) \*/", body)), name)


def unmatched(own: Iterable[Function], others: Iterable[Function]) -> Iterator[Function]:
    """Each of `others` matches one function at most."""
    left = Counter(others)
    for function in own:
        left[function] -= 1
        if left[function] < 0:
            yield function


def read_library(library: Path, cuobjdump: str) -> list[Function]:
    listing = subprocess.run([cuobjdump, "-sass", library], stdout=subprocess.PIPE, text=True, check=True).stdout
    return list(functions(listing)) or sys.exit(f"{library} must hold SASS, got none: is it a CUDA build?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("--cuobjdump", default="cuobjdump", help="the program, if it is not on PATH")
    arguments = parser.parse_args()
    before, after = (read_library(library, arguments.cuobjdump) for library in (arguments.before, arguments.after))
    lines = [
        f"{sign} {function.architecture} {function.instructions:6} instructions  {function.name}\n"
        for sign, own, others in (("-", before, after), ("+", after, before))
        for function in unmatched(own, others)
    ]
    if lines:
        subprocess.run(["c++filt"], input="".join(lines), text=True, check=True)
        sys.exit(1)
    print(f"The same SASS in all {len(after)} functions")


if __name__ == "__main__":
    main()
