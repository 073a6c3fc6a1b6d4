"""What every function that opens a file checks and explains."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def explained_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}. GGUF files need an extra: pip install 'tilewright[gguf]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
