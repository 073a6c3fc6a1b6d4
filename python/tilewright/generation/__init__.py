"""Text from a GGUF file, on this package's operators. Needs ``pip install tilewright[gguf]``."""

import os

import torch

from ..integrations.gguf._errors import check_dtype, explained_errors
from ._checks import check_integer, usable_device
from ._model import Model
from ._tokenizer import Tokenizer

__all__ = ["Model", "Tokenizer", "load"]


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    context: int = 4096,
    batch: int = 1,
) -> Model:
    """The model of a ``llama``, ``qwen3`` or ``qwen35`` file, or of any part of a split one.

    Args:
        device: By default the GPU, if there is one.
        dtype: Of the activations and of the weights that are not packed: bfloat16, float16 or float32. By default
            bfloat16 on a GPU, and float32 on the CPU.
        context: The most tokens of a prompt and its answer together. The cache is allocated for them now.
        batch: How many prompts are decoded side by side.

    Raises:
        ValueError: The file is damaged or unsupported. The message names the key or the tensor.
        torch.OutOfMemoryError: The weights and the cache would not fit. Nothing has been allocated.
    """
    device = usable_device(device)
    check_dtype(dtype or torch.float32)
    check_integer("context", context, 2, 1 << 29)
    check_integer("batch", batch, 1, 1 << 16)
    with explained_errors(path):
        from ..integrations.gguf._weights import Weights
        from ._building import build_model

        return build_model(Weights(path, device), dtype, context, batch)
