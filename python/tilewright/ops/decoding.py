"""The private operators of a decoding step. Each joins what the plain layers do in several launches."""

from typing import Any

import torch
from torch import Tensor

from .library import register_for_inference

frozen_linear = torch.ops.tilewright._pq2_frozen_linear.default
add_rms_norm = torch.ops.tilewright._add_rms_norm.default
output_gate = torch.ops.tilewright._output_gate.default
delta_step_inputs = torch.ops.tilewright._delta_step_inputs.default
attention_step = torch.ops.tilewright._attention_step.default

# The limits of output_gate.
MAX_GATE_BLOCK, GATED_NORM_HEADS = 2048, (8, 16, 32, 64, 128, 256)


def _like_first(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


def _product(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


register_for_inference(frozen_linear, _product)
register_for_inference(add_rms_norm, lambda x, *args: (_like_first(x), _like_first(x)))
register_for_inference(output_gate, _like_first)
register_for_inference(delta_step_inputs, lambda x, weight, state, *gates: (_like_first(x), _product(*gates)))
register_for_inference(attention_step, _like_first)
