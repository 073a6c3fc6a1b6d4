"""transformers' experts modules: one fused call where the module's form is ours, else operators around its own gate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...nn.experts import FoundExperts
from ...ops.gemm import segment_matmul
from ...ops.moe import moe_experts
from ...ops.moe_routing import moe_combine, moe_dispatch
from ._gates import activate, fusable_gate
from ._llama4 import serves_llama4

# Takes the module, the name of one of its projections, rows sorted by expert, and their `ptr`.
Projector = Callable[[Any, str, Tensor, Tensor], Tensor]


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate = _fused_gate(module)
    if gate is None:
        return compose(_project, module, hidden_states, top_k_index, top_k_weights)
    gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
    biases = _bias(module, "gate_up_proj"), _bias(module, "down_proj")
    recipe, interleaved = getattr(module, "recipe", None), not module.is_concatenated
    out = moe_experts(
        hidden_states, top_k_index, top_k_weights, gate_up, down, *biases, *gate, None, recipe, interleaved
    )
    return out.to(hidden_states.dtype)  # as eager experts do under autocast


def _fused_gate(module: Any) -> tuple[str, float | None] | None:
    return None if _has_norm(module) else fusable_gate(module)


def find_experts(implementation: str, model: torch.nn.Module) -> FoundExperts:
    """Those that `convert_to_float8` can convert."""
    module: Any
    for name, module in model.named_modules():
        if serves_llama4(module, implementation):
            yield f"{name}.experts", module.experts, module.experts.down_proj.shape[:0:-1]
        elif (
            hasattr(module, "is_concatenated")
            and module.config._experts_implementation == implementation
            and module.down_proj.element_size() > 1
            and _fused_gate(module)
        ):
            _, rows, cols = module.down_proj.shape
            yield name, module, (cols, rows) if module.is_transposed else (rows, cols)


def compose(project: Projector, module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    rows, ptr, positions = moe_dispatch(hidden, top_k_index, module.down_proj.shape[0])
    first, second = projection_names(module)
    rows = activate(module, project(module, first, rows, ptr))
    rows = project(module, second, rows, ptr)
    if _has_norm(module):
        rows = module._apply_post_expert_norm(rows, _expert_of_each_row(rows, ptr))
    return moe_combine(rows, positions, top_k_weights).to(hidden.dtype)


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # transformers 5.17 lacks the flag


def _bias(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if module.has_bias else None


def _project(module: Any, name: str, rows: Tensor, ptr: Tensor) -> Tensor:
    weight = getattr(module, name)
    return segment_matmul(rows, ptr, weight if module.is_transposed else weight.mT, _bias(module, name))


def _expert_of_each_row(rows: Tensor, ptr: Tensor) -> Tensor:
    """The unused rows at the end count as the last expert's, so that a norm can index its weights with any of them."""
    row_numbers = torch.arange(rows.shape[0], dtype=ptr.dtype, device=ptr.device)
    return torch.searchsorted(ptr, row_numbers, right=True).clamp(max=ptr.shape[0] - 1) - 1
