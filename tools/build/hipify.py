"""Translates the portable GPU sources to HIP, inside the build folder."""

import io
from contextlib import redirect_stderr
from pathlib import Path

from .dependencies import write_if_changed
from .settings import CSRC, ROOT

FOLDER = ROOT / "build/hip/source"


def is_portable(path: Path) -> bool:
    return not path.stem.endswith(("_sm80", "_sm90", "_sm100"))


def translate(kernels: list[Path]) -> dict[Path, Path]:
    """Where each kernel's translation is. hipify writes beside what it reads, so it reads a copy."""
    from torch.utils.hipify.hipify_python import hipify  # only this back end pays for importing torch

    headers = [path for path in CSRC.rglob("*") if path.suffix in (".h", ".cuh") and is_portable(path)]
    copies = {path: FOLDER / path.relative_to(CSRC) for path in [*kernels, *headers]}
    for path, copy in copies.items():
        write_if_changed(copy, path.read_bytes())
    with redirect_stderr(io.StringIO()):  # it reports success, in colour
        results = hipify(
            project_directory=str(FOLDER),
            output_directory=str(FOLDER),
            header_include_dirs=["."],
            includes=[],
            extra_files=[*map(str, copies.values())],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
            hip_clang_launch=True,
            show_progress=False,
        )
    return {path: Path(str(results[str(copies[path])].hipified_path)) for path in kernels}
