"""Which of a model's modules can keep a token's bits, and with which layer."""

from typing import Any

import torch
from transformers import PreTrainedModel

from ...nn._forwards import change_class, has_foreign_forward
from ._gates import activation_of, fusable_gate
from ._invariant_layers import Invariant, Linear, Mlp, RmsNorm, Rotary, Router, invariant_class

# Those whose code has been read: any other may compute what it likes between its layers.
FAMILIES = ("GptOss", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
_FORMS = {"RMSNorm": RmsNorm, "MLP": Mlp, "RotaryEmbedding": Rotary, "TopKRouter": Router}
_UNCHANGED = ("Attention", "DecoderLayer", "Experts", "ForCausalLM", "Model", "SparseMoeBlock")
_PLAIN = (torch.nn.Dropout, torch.nn.Embedding, torch.nn.Identity)
_CONTAINERS = (torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.ParameterDict, torch.nn.Sequential)


class _Unserved(Exception):
    pass


def _role(module: torch.nn.Module) -> str | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return None
    roles = (kind.__name__.removeprefix(family) for family in FAMILIES if kind.__name__.startswith(family))
    if role := next((role for role in roles if role in _FORMS or role in _UNCHANGED), None):
        return role
    raise _Unserved(f"it serves the language models of {', '.join(FAMILIES)}")


def _form_of(module: Any) -> type[Invariant] | None:
    """None for a module that can stay as it is."""
    if isinstance(module, Invariant) or type(module) in (*_PLAIN, *_CONTAINERS) or activation_of(module):
        return None
    if type(module) is torch.nn.Linear:
        return Linear
    role = _role(module)
    if role is None:  # a wrapper, such as an adapter's, is trusted to add up its layers' results
        if next(module.parameters(False), None) is not None or next(module.children(), None) is None:
            raise _Unserved("its computation is not known")
    elif role == "RotaryEmbedding" and ("dynamic" in module.rope_type or module.rope_type == "longrope"):
        raise _Unserved(f"the frequencies of the rope_type {module.rope_type!r} follow the batch's longest sequence")
    elif role == "MLP" and hasattr(module, "router"):
        return None
    elif role == "MLP" and activation_of(module.act_fn) != "silu":
        raise _Unserved(f"its activation must be SiLU, got {module.act_fn}")
    elif role == "Experts" and not fusable_gate(module):
        raise _Unserved("moe_experts does not have its gate")
    return _FORMS.get(role or "")


def convert(model: torch.nn.Module, implementation: str) -> None:
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(f"make_batch_invariant: model must be or hold a transformers model, got {type(model).__name__}")
    changes: list[tuple[Any, type]] = []
    # From the leaves up, so that the error names the module itself and not the model around it.
    for name, module in reversed(list(model.named_modules())):
        try:
            if form := _form_of(module):
                if has_foreign_forward(module):
                    raise _Unserved("its forward has been replaced")
                changes.append((module, form))
        except _Unserved as reason:
            message = f"make_batch_invariant cannot serve the module {name!r}, a {type(module).__name__}: {reason}"
            raise NotImplementedError(message) from None

    for each in models:
        each.set_attn_implementation(implementation)
        each.set_experts_implementation(implementation)
    for module, layer in changes:
        change_class(module, invariant_class(layer, module.__class__))
