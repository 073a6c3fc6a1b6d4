"""What the attention integrations share."""

import torch
from torch import Tensor

_FEATURE_MULTIPLE = 8


def widened(heads: Tensor) -> Tensor:
    """To a size that attention takes. Zeros change no score."""
    missing = -heads.shape[-1] % _FEATURE_MULTIPLE
    return torch.nn.functional.pad(heads, (0, missing)) if missing else heads
