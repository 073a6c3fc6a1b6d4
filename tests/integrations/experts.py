"""Inputs of transformers' experts modules, and the comparison with their eager form."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integrations.models import COMMON

EXPERTS, WIDTH, INNER = 6, 64, 48
SETTINGS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
}
LLAMA4 = {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER}


def build_model(name, device, dtype=torch.float32, top_k=2, **settings):
    settings = {**COMMON, "head_dim": 16, "num_experts_per_tok": top_k, **SETTINGS.get(name, LLAMA4), **settings}
    config = AutoConfig.for_model(name, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="tilewright")
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    return model.to(device, dtype)


def random_inputs(device, dtype, tokens=150, width=WIDTH, ids=(0, EXPERTS)):
    """hidden, top_k_index, top_k_weights, and a gradient for the output."""
    hidden, grad = torch.randn(2, tokens, width, device=device, dtype=dtype)
    return hidden, torch.randint(*ids, (tokens, 3), device=device), torch.rand_like(hidden[:, :3]), grad


def in_dtype(inputs, dtype):
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs]


def module_results(module, hidden, index, weights, grad, forward=None):
    """The output and all gradients, by name."""
    leaves = {"hidden": hidden.detach().requires_grad_(), "weights": weights.detach().requires_grad_()}
    out = (module if forward is None else forward)(leaves["hidden"], index, leaves["weights"])
    leaves |= {key: parameter for key, parameter in module.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def with_eager_experts(module):
    twin = copy.deepcopy(module)
    twin.config._experts_implementation = "eager"
    return twin


def assert_as_close_as_baseline(actual, exact, baseline, allowance):
    """Each tensor may be twice as far from `exact` as the baseline's, in norm, plus `allowance` of its own norm."""
    assert actual.keys() == exact.keys()
    for key, expected in exact.items():
        assert (actual[key].shape, actual[key].dtype) == (baseline[key].shape, baseline[key].dtype), key
        error, plain_error = ((results[key].double() - expected).norm().item() for results in (actual, baseline))
        size = expected.norm().item()
        limit = 2 * plain_error + allowance * size
        assert error <= limit, f"{key}: the error is {error:.3g} of {size:.3g}, above {limit:.3g}"
