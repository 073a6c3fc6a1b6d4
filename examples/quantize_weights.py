"""Casts a model's weight matrices to FP8 with each recipe, and prints the relative error of each layer."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

import tilewright as tw
from options import add_device_option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def per_tensor(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = tw.fp8_scale_from_amax(tw.fp8_amax(weight), dtype)
    return tw.fp8_cast(weight, scale, dtype), scale.reciprocal()


# Each gives the data and its scale_inv.
RECIPES: dict[str, Callable[[Tensor, torch.dtype], tuple[Tensor, Tensor]]] = {
    "unscaled": lambda weight, dtype: (tw.fp8_cast(weight, one := torch.ones(1, device=weight.device), dtype), one),
    "tensor": per_tensor,
    "128x128": partial(tw.fp8_quantize_blockwise, block=(128, 128)),
    "row": partial(tw.fp8_quantize_blockwise, block=(1, -1)),
    "1x128": partial(tw.fp8_quantize_blockwise, block=(1, 128)),
}


def find_files(model: str) -> list[Path]:
    path = Path(model).expanduser()
    if not path.exists():
        if path.suffix == ".safetensors" or model.startswith(("/", ".", "~")):
            raise FileNotFoundError("no such file or folder")
        path = Path(snapshot_download(model, allow_patterns=["*.safetensors", "*.safetensors.index.json"]))
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.safetensors"))
    if missing := sorted(shards_named(path, files) - {file.name for file in files}):
        raise FileNotFoundError(f"the checkpoint lacks {len(missing)} of its files, such as {missing[0]}")
    return files


def shards_named(folder: Path, files: list[Path]) -> set[str]:
    """By an index, or by a name such as model-00001-of-00003.safetensors."""
    names = set()
    for index in folder.glob("*.safetensors.index.json"):
        names.update(json.loads(index.read_bytes()).get("weight_map", {}).values())
    for file in files:
        if match := re.fullmatch(r"(.*-)(\d{5})-of-(\d{5})\.safetensors", file.name):
            stem, _, count = match.groups()
            first = 0 if file.with_name(f"{stem}00000-of-{count}.safetensors").exists() else 1
            names.update(f"{stem}{first + n:05}-of-{count}.safetensors" for n in range(int(count)))
    return names


def read_matrices(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that a model of any size fits."""
    for file in files:
        with file.open("rb") as start:
            if start.read(23) == b"version https://git-lfs":
                raise ValueError(f"{file.name} is a Git LFS pointer: fetch the file itself with `git lfs pull`")
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                header = tensors.get_slice(name)
                if header.get_dtype() in ("BF16", "F16", "F32") and len(header.get_shape()) >= 2:
                    yield name, tensors.get_tensor(name)


def relative_errors(weight: Tensor, dtype: torch.dtype) -> list[float]:
    """The norm of each recipe's error over the norm of the weights."""
    norm = torch.linalg.vector_norm(weight, dtype=torch.float64).clamp(min=1e-300)
    errors = (tw.fp8_dequantize(*recipe(weight, dtype), torch.float32) - weight for recipe in RECIPES.values())
    return [(torch.linalg.vector_norm(error, dtype=torch.float64) / norm).item() for error in errors]


def print_row(errors: list[float], name: str) -> None:
    print("".join(f"{error:9.3%}" for error in errors), "", name.encode("unicode_escape").decode(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        help="a safetensors file, a folder of them, or a model on the Hugging Face hub; default: %(default)s",
    )
    parser.add_argument("--format", choices=FORMATS, default="e4m3")
    add_device_option(parser)
    args = parser.parse_args()

    rows: list[list[float]] = []
    try:
        for name, weight in read_matrices(find_files(args.model)):
            if not rows:
                print("".join(f"{recipe:>9}" for recipe in RECIPES), " layer")
            rows.append(relative_errors(weight.to(args.device), FORMATS[args.format]))
            print_row(rows[-1], name)
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: cannot read safetensors from {args.model}: {error}")
    if not rows:
        sys.exit(f"error: {args.model} has no bfloat16, float16 or float32 matrix in a safetensors file")
    print_row(torch.tensor(rows).mean(0).tolist(), f"mean of {len(rows)} layers")


if __name__ == "__main__":
    main()
