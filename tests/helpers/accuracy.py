"""The error rule: against float64, at most twice a baseline's error, plus a small allowance."""

import torch


def cut_to_tf32(tensor):
    return (tensor.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def error_bound(exact, baseline, magnitude, relative_allowance=2**-20):
    """`exact` is the formula in float64, and `magnitude` the same on absolute values.

    The allowance covers cases so small that the baseline is exact by luck.
    """
    rounding = torch.finfo(baseline.dtype).eps / 2 * largest(exact)
    if baseline.dtype == torch.float64:
        relative_allowance = 2**-45
    return 2 * largest(baseline.double() - exact) + rounding + relative_allowance * largest(magnitude)


def assert_error_rule(actual, exact, baseline, magnitude, relative_allowance=2**-20, name="result"):
    assert actual.shape == exact.shape, name
    assert actual.dtype == baseline.dtype, name
    error, bound = largest(actual.double() - exact), error_bound(exact, baseline, magnitude, relative_allowance)
    assert error <= bound, f"{name}: error {error:.3g} is over the bound {bound:.3g}"


def outputs_and_gradients(function, operands, grads):
    """`function` maps the operands to a list of outputs; `grads` are those outputs' gradients."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    outputs = function(*leaves)
    gradients = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    return [output.detach() for output in outputs] + list(gradients)


def assert_matches_formula(function, formula, operands, grads, tf32=False):
    """Holds a multilinear operator and all its gradients to the error rule. `formula` is plain PyTorch."""

    def evaluate(convert):
        return outputs_and_gradients(formula, [convert(t) for t in operands], [convert(g) for g in grads])

    results = zip(
        outputs_and_gradients(function, operands, grads),
        evaluate(lambda tensor: tensor.double()),
        evaluate(cut_to_tf32 if tf32 else torch.Tensor.contiguous),
        evaluate(lambda tensor: tensor.double().abs()),
        strict=True,
    )
    names = [f"output {i}" for i in range(len(grads))] + [f"gradient {i}" for i in range(len(operands))]
    for name, tensors in zip(names, results, strict=True):
        assert_error_rule(*tensors, name=name)
