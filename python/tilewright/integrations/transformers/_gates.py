"""What an experts module does between its two projections, and whether `moe_experts` does the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

# By exact type, since a subclass may compute anything.
_ACTIVATIONS = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
# Gates that clamp as moe_experts does, by name, so that no model need be imported. Others with the same attributes
# clamp after the activation, or add 1 to the up projection.
_CLAMP_THEN_ACT_FN = ("DeepseekV4Experts._apply_gate",)
_CLAMP_THEN_SILU = ("Glm5NextTextExperts._apply_gate", "HYV4Experts._apply_gate", "HYV4VLExperts._apply_gate")


def _class_gate(module: Any) -> Callable[..., Tensor] | None:
    """None if the instance has a gate of its own."""
    return None if "_apply_gate" in module.__dict__ else type(module)._apply_gate


@torch.compiler.assume_constant_result  # Dynamo finds a function's __qualname__ unequal to every string
def _name_of(gate: Callable[..., Tensor]) -> str:
    return gate.__qualname__


def activation_of(act_fn: Any) -> str | None:
    return "silu" if act_fn is torch.nn.functional.silu else _ACTIVATIONS.get(type(act_fn))


def fusable_gate(module: Any) -> tuple[str, float | None] | None:
    """The `activation` and `limit` with which moe_experts computes the module's gate, if they are known."""
    gate = _class_gate(module)
    if gate is None or not (module.has_gate and gate.__module__.startswith("transformers.")):
        return None
    name = _name_of(gate)
    if name == "GptOssExperts._apply_gate" and module.alpha == 1.702 and not module.is_concatenated:
        return "gpt_oss", module.limit
    if gate is not _default_apply_gate and not module.is_concatenated:
        return None
    if name in _CLAMP_THEN_SILU:
        return "silu", module.swiglu_limit
    if gate is not _default_apply_gate and name not in _CLAMP_THEN_ACT_FN:
        return None
    if (activation := activation_of(module.act_fn)) is None:
        return None
    return activation, None if gate is _default_apply_gate else module.limit


def activate(module: Any, projected: Tensor) -> Tensor:
    if not module.has_gate:
        return module.act_fn(projected)
    # A module's own gate knows its layout. The default one takes any for concatenated.
    if not module.is_concatenated and _class_gate(module) is _default_apply_gate:
        return module.act_fn(projected[:, ::2]) * projected[:, 1::2]
    return module._apply_gate(projected)
