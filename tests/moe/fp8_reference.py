"""moe_experts in blockwise FP8, in float64 with a rounding wherever the operator has one."""

import torch
from torch.nn.functional import pad

from .reference import NAMES, gated

ROW, COLUMN, SQUARE = (1, 128), (128, 1), (128, 128)


def in_fp8(matrix, block):
    """Each block is scaled by the largest power of two that keeps it within 448."""
    (rows, cols), (height, width) = matrix.shape, block
    padded = pad(matrix, (0, -cols % width, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, padded.shape[1] // width, width)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scale = torch.where(amax > 0, 2 ** (448 / amax).log2().floor(), 1)
    return ((blocks * scale).float().to(torch.float8_e4m3fn).double() / scale).view_as(padded)[:rows, :cols]


def fp8_formula(layer):
    """The output and the gradients, in the order of NAMES."""
    hidden, weights, gate_up, down, *biases = operands = [tensor.double() for tensor in layer.operands]
    results = dict(zip(NAMES, map(torch.zeros_like, [hidden, *operands]), strict=False))
    gate = {name: value for name, value in layer.options.items() if name != "recipe"}

    def stored(values):
        return values.to(layer.grad.dtype).double()

    for expert in range(len(down)):
        token, choice = torch.where(layer.index == expert)
        x, grad, weight = hidden[token], layer.grad.double()[token], weights[token, choice, None]
        of_gate_up, of_down = in_fp8(gate_up[expert], SQUARE), in_fp8(down[expert], SQUARE)
        first_bias, second_bias = [bias[expert] for bias in biases] or (0, 0)
        first = stored(in_fp8(x, ROW) @ of_gate_up.T + first_bias)
        second = stored(in_fp8(stored(gated(first, **gate)), ROW) @ of_down.T + second_bias)
        results["out"].index_add_(0, token, weight * second)

        kept = stored(in_fp8(first, ROW)).requires_grad_()
        activated, grad_activated = gated(kept, **gate), stored(in_fp8(grad, ROW) @ of_down)
        grad_first = stored(torch.autograd.grad(activated, kept, weight * grad_activated)[0])
        activated = activated.detach()
        results["hidden"].index_add_(0, token, stored(in_fp8(grad_first, ROW) @ of_gate_up))
        results["top_k_weights"][token, choice] = (grad_activated * activated).sum(1) + (grad * second_bias).sum(1)
        results["gate_up"][expert] = in_fp8(grad_first, COLUMN).T @ in_fp8(x, COLUMN)
        results["down"][expert] = in_fp8(grad, COLUMN).T @ in_fp8(stored(weight * activated), COLUMN)
        if biases:
            results["gate_up_bias"][expert] = grad_first.sum(0)
            results["down_bias"][expert] = stored(weight * grad).sum(0)
    return list(results.values())


def assert_matches_fp8_formula(layer, results, tolerance=0.01):
    """A sum's last bit can move a later cast by a step, so single values may differ. FP8 itself is 3 to 6% off."""
    for name, actual, expected in zip(NAMES, results, fp8_formula(layer), strict=False):
        if actual is None:
            continue
        error, norm = (actual.double() - expected).norm(), expected.norm()
        assert error <= tolerance * norm, f"{name} is off by {error / norm:.2%}"
