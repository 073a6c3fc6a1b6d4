"""From an open file to a model, if it fits."""

import os
from collections.abc import Callable

import torch

from ..integrations.gguf._loader import Loader
from ..integrations.gguf._weights import Weights
from ._decoder import PIECE_TOKENS, Decoder
from ._model import Model
from ._network import Network, cache_bytes


def build_model(
    weights: Weights,
    dtype: torch.dtype | None,
    context: int,
    batch: int,
    progress: Callable[[int], object] | None = None,
) -> Model:
    dtype = dtype or (torch.float32 if weights.device.type == "cpu" else torch.bfloat16)
    loader = Loader(weights, dtype, progress)
    _refuse_too_large(loader, context, batch)
    with torch.inference_mode(), torch.device("cpu"):
        return Model(Decoder(Network(loader, context, batch)), weights.metadata)


def _refuse_too_large(loader: Loader, context: int, batch: int) -> None:
    sizes, device = loader.architecture, loader.weights.device
    weights, cache = loader.held_bytes(), cache_bytes(sizes, loader.dtype, context, batch)
    activations = (
        min(context, PIECE_TOKENS[device.type]) * (3 * sizes.mlp_width + 4 * sizes.width) * loader.dtype.itemsize
    )
    if device.type == "cpu":
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        room = (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    if (needed := weights + cache + activations) > room:
        raise torch.OutOfMemoryError(
            f"the model needs {needed / 1e9:.2f} GB, and {device} has {room / 1e9:.2f} GB for it. The weights take "
            f"{weights / 1e9:.2f} GB, and the cache for {batch} x {context} tokens {cache / 1e9:.2f} GB"
        )
