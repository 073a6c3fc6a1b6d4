"""One call of an operator, and how to derive the call with gradients from a formula."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.properties.expectations import Near


@dataclass
class Case:
    """Both functions take `args`, with a tensor for each Stored. They return the results, and their expectations."""

    call: Callable
    reference: Callable
    args: list
    cpu_only: bool = False
    unordered_on_gpu: tuple = ()  # the results whose bits need not repeat there


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def differentiable(draw, function, formula, operands, grads, constants=(), magnitude=None, plain=None):
    """A case for the results of `function(*operands, *constants)`, and for the gradients of some operands.

    `magnitude` is the formula to use on absolute values, and `plain` turns an operand into the baseline's.
    """
    # Which gradients are wanted decides which kernels run.
    chance = draw.pick("gradient_chance", [1, 1, 1, 0.5, 0.5, 0])
    wanted = [operand is not None and draw.random.random() < chance for operand in operands]

    def evaluate(function, operands, grads, constants):
        operands = [t.detach().requires_grad_() if flag else t for t, flag in zip(operands, wanted, strict=True)]
        leaves = [operand for operand, flag in zip(operands, wanted, strict=True) if flag]
        outputs = as_list(function(*operands, *constants))
        pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        if pairs:
            reached, their_grads = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(reached, leaves, their_grads, materialize_grads=True)
        else:
            gradients = map(torch.zeros_like, leaves)
        return [*(output.detach() for output in outputs), *gradients]

    def reference(operands, grads, constants):
        def evaluate_on(function, convert):
            converted = ([None if t is None else convert(t) for t in tensors] for tensors in (operands, grads))
            return evaluate(function, *converted, constants)

        exact = evaluate_on(formula, torch.Tensor.double)
        baseline = evaluate_on(formula, plain or torch.Tensor.contiguous)
        magnitudes = evaluate_on(magnitude or formula, lambda tensor: tensor.double().abs())
        return [Near.by_error_rule(*tensors) for tensors in zip(exact, baseline, magnitudes, strict=True)]

    return Case(lambda *args: evaluate(function, *args), reference, [list(operands), list(grads), list(constants)])
