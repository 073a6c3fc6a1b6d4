"""Which kernels the sources define, and which of them a run launches."""

import re
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
NVRTC_KERNEL = "tilewright_kernel"
CUTLASS_KERNEL = "tilewright::gemm::PointerArray"  # the argument of CUTLASS's own kernel template

_ATTRIBUTE = r"(?:__launch_bounds__|TW_LAUNCH_BOUNDS|__maxnreg__)"


def kernels_in_sources():
    """Names such as `tilewright::gemm::tile_kernel`."""
    names = {NVRTC_KERNEL, CUTLASS_KERNEL}
    for path in [*CSRC.rglob("*.cu"), *CSRC.rglob("*.cuh")]:
        text = re.sub(r"//.*", "", path.read_text())
        for found in re.finditer(rf"__global__\s+void\s+(?:{_ATTRIBUTE}\([^{{]*?\)\s+)?(\w+)\(", text):
            namespace = re.findall(r"^namespace (tilewright[\w:]*)", text[: found.start()], re.M)[-1]
            names.add(f"{namespace}::{found[1]}")
    return names


def template_of(text):
    """The name of the first kernel of ours in a demangled text, without its template arguments."""
    plain = text.replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    found = re.search(r"\btilewright(?:_kernel|(?:::\w+)+)", plain)
    return found and found[0]
