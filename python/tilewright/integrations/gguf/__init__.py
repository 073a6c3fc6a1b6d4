"""Opens GGUF files, those with ternary and rotated weights included. Needs ``pip install tilewright[gguf]``."""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...nn import TernaryEmbedding, TernaryLinear
from ._errors import check_dtype, explained_errors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["from_gguf", "load", "read_metadata"]


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's keys, with numbers, strings and lists as their values. No weight is read."""
    with explained_errors(path):
        from ._reader import Reader

        return Reader(path).metadata


def load(
    path: str | os.PathLike[str], device: torch.device | str = "cpu"
) -> tuple[dict[str, TernaryLinear | TernaryEmbedding | Tensor], dict[str, Any]]:
    """The file's tensors by name, and its metadata.

    A ternary ``token_embd.weight`` becomes a :class:`TernaryEmbedding` and any other ternary matrix a
    :class:`TernaryLinear`, each with its rotation and without a bias. The rest become plain tensors: in float32 if they
    were quantised or rotated, with the rotation multiplied in, and otherwise as they are stored.

    Raises:
        ValueError: The file is damaged or unsupported. The message names the key or the tensor.
    """
    with explained_errors(path):
        from ._weights import Weights

        weights = Weights(path, torch.device(device))
        return weights.load_all(), dict(weights.metadata)


def from_gguf(
    path: str | os.PathLike[str], device: torch.device | str = "cpu", dtype: torch.dtype = torch.bfloat16
) -> "PreTrainedModel":
    """A transformers causal language model, ready for inference, from a ``llama``, ``qwen3`` or ``qwen35`` file.

    Its ``save_pretrained`` raises, since ``from_pretrained`` could not rebuild the layers.

    Args:
        dtype: Of the activations and of the weights that are not ternary: bfloat16, float16 or float32.

    Raises:
        ValueError: As for :func:`load`, or the file does not describe a whole model of those architectures.
    """
    check_dtype(dtype)
    with explained_errors(path):
        from ._loader import Loader
        from ._model import build_model
        from ._weights import Weights

        return build_model(Loader(Weights(path, torch.device(device)), dtype))
