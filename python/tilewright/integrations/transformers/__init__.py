"""Back ends for Hugging Face transformers. Needs ``pip install tilewright[transformers]``."""

from functools import cache, partial
from typing import TypeVar

import torch

__all__ = ["make_batch_invariant", "register"]

Model = TypeVar("Model", bound=torch.nn.Module)

# transformers takes any name that contains "flash" or "sdpa" for one of its own.
_NAME = "tilewright"


def register() -> None:
    """Makes ``"tilewright"`` an ``attn_implementation`` and an ``experts_implementation`` of every model.

    A layer that needs a feature which the kernels lack runs transformers' own attention, with one warning.
    Calling this again does no harm.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        message = f"{error}. The back end needs transformers 5.17 or later: pip install 'tilewright[transformers]'"
        raise type(error)(message, name=error.name) from error

    from ._attention import attention_forward
    from ._experts import experts_forward
    from ._experts_fp8 import fp8_experts_forward
    from ._mask import build_mask

    AttentionInterface.register(_NAME, attention_forward)
    # Without a mask function of the same name, transformers drops the padding silently.
    AttentionMaskInterface.register(_NAME, build_mask)
    _wrap_transformers()
    ALL_EXPERTS_FUNCTIONS.register(_NAME, experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, fp8_experts_forward)


def make_batch_invariant(model: Model) -> Model:
    """Puts all of a model's layers on operators that keep a token's bits under :class:`tilewright.batch_invariant`.

    It works in place and returns ``model``. Parameters and checkpoints stay as they are.

    Raises:
        NotImplementedError: Names a module that it cannot serve. Nothing has changed then.
    """
    register()
    from ._invariance import convert

    convert(model, _NAME)
    return model


@cache
def _wrap_transformers() -> None:
    """Where it has no interface. Models with another back end pass through untouched."""
    from transformers import PreTrainedModel

    from ...nn.experts import EXPERT_FINDERS
    from ._batching import allow_continuous_batching
    from ._experts import find_experts
    from ._llama4 import allow_llama4
    from ._own_attention import allow_own_attention
    from ._positions import calling_with_positions

    PreTrainedModel.__call__ = calling_with_positions(_NAME)  # type: ignore[method-assign]
    allow_continuous_batching(_NAME)
    allow_own_attention(_NAME)
    allow_llama4(_NAME)
    EXPERT_FINDERS.append(partial(find_experts, _NAME))
