"""Llama 4's experts, which do not call transformers' experts interface and would each take every token."""

import sys
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...ops.moe import moe_experts
from ._gates import activation_of

_MODULE = "transformers.models.llama4.modeling_llama4"


def allow_llama4(implementation: str) -> None:
    check = PreTrainedModel.get_correct_experts_implementation

    @wraps(check)
    def checked(model: PreTrainedModel, requested_experts: str | None) -> str:
        chosen = check(model, requested_experts)
        if model.config.model_type in ("llama4", "llama4_text"):
            config = model.config.get_text_config()
            if chosen == implementation:
                _wrap_layers(implementation)
            # transformers stores a new choice only for the models that call its interface.
            if hasattr(model, "all_tied_weights_keys") and implementation in (chosen, config._experts_implementation):
                config._experts_implementation_internal = model.config._experts_implementation_internal = chosen
        return chosen

    PreTrainedModel.get_correct_experts_implementation = checked  # type: ignore[method-assign, assignment]


def serves_llama4(layer: Any, implementation: str) -> bool:
    """Quantisers put experts of another class in a layer."""
    return (
        type(layer).__name__ == "Llama4TextMoe"
        and type(layer.experts).__name__ == "Llama4TextExperts"
        and layer.shared_expert.config._experts_implementation == implementation
        and activation_of(layer.experts.act_fn) is not None
    )


@cache
def _wrap_layers(implementation: str) -> None:
    layer_type = sys.modules[_MODULE].Llama4TextMoe
    own_forward = layer_type.forward

    @wraps(own_forward)
    def forward(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not serves_llama4(layer, implementation):
            return own_forward(layer, hidden_states)
        hidden, experts = hidden_states.reshape(-1, layer.hidden_dim), layer.experts
        scores, logits = layer.router(hidden)
        index = logits.topk(layer.top_k, dim=1).indices
        # A score scales an expert's input, so each slot is a token of its own.
        slots = (hidden[:, None] * scores.gather(1, index)[..., None]).flatten(0, 1)
        routed = moe_experts(
            slots,
            index.view(-1, 1),
            torch.ones_like(slots[:, :1]),
            experts.gate_up_proj.mT,
            experts.down_proj.mT,
            activation=activation_of(experts.act_fn) or "",
            recipe=getattr(experts, "recipe", None),
        )
        return layer.shared_expert(hidden) + routed.unflatten(0, index.shape).sum(1), logits

    layer_type.forward = forward
