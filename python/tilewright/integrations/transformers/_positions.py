"""What a model's position_ids say about packing, and how they reach attention where the model does not pass them on."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ._refusals import refuse_any

_CROSS_ATTENTION_INPUTS = ("encoder_hidden_states", "cross_attention_states")
_thread = threading.local()
_known_names: dict[type, tuple[str, ...]] = {}


def find_restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """`[B, S]`: the tokens, other than a row's first, that begin a packed sequence. Only `real` tokens count.

    A row is packed if its positions form runs that count up by one, each run after the first starts at the row's
    smallest position, and some run is longer than one token. Other patterns, such as a shuffle, have other meanings.
    """
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real.to(positions.device)
    positions, real = torch.broadcast_tensors(positions, real)
    columns = torch.arange(positions.shape[1], device=positions.device)
    previous = torch.nn.functional.pad(columns.where(real, -1).cummax(-1).values[:, :-1], (1, 0), value=-1)
    step, skipped = positions - positions.gather(1, previous.clamp(min=0)), columns - previous - 1
    counts_up = (step >= 1) & (step <= skipped + 1)  # padding may take up positions or not
    follows = real & (previous >= 0)
    restarts = follows & ~counts_up
    smallest = positions.where(real, positions.amax(-1, keepdim=True)).amin(-1, keepdim=True)
    packed = (follows & counts_up).any(-1) & ~(restarts & (positions - skipped > smallest)).any(-1)
    return restarts & packed[:, None]


class ModelCall:
    """One call of a model, or of a model within it."""

    def __init__(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = _parameter_names(type(model))
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        self.position_ids, self.attention_mask = inputs.get("position_ids"), inputs.get("attention_mask")
        self.attends_across = any(inputs.get(name) is not None for name in _CROSS_ATTENTION_INPUTS)
        self.reads_positions = "position_ids" in names
        self.has_two_stacks = "decoder_input_ids" in names  # whose cross-attention would mix the sequences
        # A user, `generate` or a model around this one may have built the masks already.
        self.is_given_masks = isinstance(self.attention_mask, dict) or getattr(self.attention_mask, "ndim", 0) == 4
        # Whether our attention has got its positions. Continuous batching passes the sequences' bounds.
        self.is_served = self.is_given_masks or "read_index" in inputs
        self.name = type(model).__name__
        self.has_own_attention = _has_own_attention(type(model))

    def take_positions(self) -> Tensor | None:
        self.is_served = self.reads_positions or self.is_given_masks
        return self.position_ids

    def refuse_unserved_packing(self) -> None:
        if (not self.is_served or self.has_two_stacks) and (restarts := self._restarts()) is not None:
            self._refuse(restarts)

    def refuse_mixing(self, mask: Tensor) -> None:
        """Of a `[B, H, Sq, Sk]` mask that the model has made for itself."""
        if self.is_given_masks or self.attends_across or (restarts := self._restarts()) is None:
            return
        if mask.shape[-2:] != (restarts.shape[1],) * 2:
            return self._refuse(restarts)
        numbers = restarts.cumsum(-1).to(mask.device)
        shown = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        self._refuse(shown & (numbers[:, None, :, None] != numbers[:, None, None]))

    def _restarts(self) -> Tensor | None:
        positions, mask = self.position_ids, self.attention_mask
        if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
            return None
        real = mask[:, -positions.shape[1] :].bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
        return find_restarts(positions, real)

    def _refuse(self, found: Tensor) -> None:
        feature = f"packed position_ids in {self.name}, which cannot keep the sequences apart"
        refuse_any(found, feature, "pad the batch instead")


@torch.compiler.assume_constant_result
def _parameter_names(model_type: Any) -> tuple[str, ...]:
    if model_type not in _known_names:  # the compiler warns of functools.cache
        _known_names[model_type] = tuple(inspect.signature(model_type.forward).parameters)[1:]
    return _known_names[model_type]


@torch.compiler.assume_constant_result
def _has_own_attention(model_type: Any) -> bool:
    """For a class without a source file, transformers answers that it cannot tell."""
    return model_type.__module__.startswith("transformers") and not model_type._can_set_attn_implementation()


def current_call() -> ModelCall | None:
    return getattr(_thread, "call", None)


def calling_with_positions(implementation: str) -> Callable[..., Any]:
    """A `__call__` for every transformers model. transformers has no other place that sees all their positions."""

    def __call__(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation != implementation:
            return super(PreTrainedModel, model).__call__(*args, **kwargs)
        outer, call = current_call(), ModelCall(model, args, kwargs)
        _thread.call = call
        try:
            result = super(PreTrainedModel, model).__call__(*args, **kwargs)
        finally:
            _thread.call = outer
        if call.position_ids is not None:
            call.refuse_unserved_packing()
            if outer is not None:
                outer.is_served = True
        return result

    return __call__
