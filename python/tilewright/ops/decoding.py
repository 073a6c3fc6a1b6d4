"""The private operators of a decoding step, for inference mode. Each joins several launches of the plain layers."""

from enum import IntEnum

import torch

frozen_linear = torch.ops.tilewright._pq2_frozen_linear.default
layer_input = torch.ops.tilewright._layer_input.default
delta_step_inputs = torch.ops.tilewright._delta_step_inputs.default
attention_step = torch.ops.tilewright._attention_step.default

# The limits of the last two sources.
MAX_GATE_BLOCK, GATED_NORM_HEADS = 2048, (8, 16, 32, 64, 128, 256)


class Source(IntEnum):
    """What `layer_input` rotates, as in hadamard.h."""

    PLAIN = 0
    NORM = 1
    ADD_NORM = 2
    SWIGLU = 3
    SIGMOID_GATE = 4
    GATED_NORM = 5
