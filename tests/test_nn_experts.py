"""tilewright.nn.Experts in one process."""

import copy
import doctest
import pickle

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tests.helpers.promises import assert_same_bits, assert_survives_saving
from tests.moe.reference import Layer
from tilewright.nn import Experts, experts

SIZES = (6, 64, 48)
PARAMETERS = ["gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"]


def random_inputs(tokens=20, device="cpu"):
    index = torch.randint(SIZES[0], (tokens, 2), device=device)
    return torch.randn(tokens, SIZES[1], device=device), index, torch.rand(tokens, 2, device=device)


def results(call, module, hidden, index, weights, grad):
    """The output and all gradients, in the order that Layer.check expects."""
    leaves = [hidden.detach().requires_grad_(), weights.detach().requires_grad_()]
    out = call(leaves[0], index, leaves[1])
    return [out.detach(), *torch.autograd.grad(out, [*leaves, *module.parameters()], grad)]


def test_docstring_example():
    failed, attempted = doctest.testmod(experts)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize("options", [{}, {"bias": True, "activation": "gelu", "limit": 1}], ids=["plain", "all"])
def test_values_and_gradients(device, options):
    layer = Layer.random(device, torch.float32, 50, 6, 3, 64, 48, ids=(-1, 7), **options)
    hidden, weights, *parameters = layer.operands
    module = Experts(*SIZES, device=device, **options)
    module.load_state_dict(dict(zip(PARAMETERS, parameters, strict=False)))
    layer.check(results(module, module, hidden, layer.index, weights, layer.grad))


def test_loads_the_state_dict_of_transformers():
    config = Qwen3MoeConfig(num_experts=6, hidden_size=64, moe_intermediate_size=48, experts_implementation="eager")
    theirs, ours, inputs = Qwen3MoeExperts(config), Experts(*SIZES), random_inputs()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


def test_starts_like_linear_layers_also_from_the_meta_device():
    planned = Experts(*SIZES, bias=True, device="meta", dtype=torch.float64)
    out = planned(*(tensor.to("meta") for tensor in random_inputs()))
    assert out.is_meta and out.shape == (20, 64)
    planned.to_empty(device="cpu").reset_parameters()
    for module in (planned, Experts(*SIZES, bias=True, dtype=torch.float64)):
        for name, fan_in in zip(PARAMETERS, [64, 48, 64, 48], strict=True):
            parameter, linear = getattr(module, name), torch.nn.Linear(fan_in, 500).weight
            assert parameter.dtype == torch.float64
            assert parameter.std().item() == pytest.approx(linear.std().item(), rel=0.1), name
            assert parameter.abs().max().item() == pytest.approx(linear.abs().max().item(), rel=0.03), name


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "script": torch.jit.script,
    "compile": lambda module: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("options", [{}, {"bias": True, "activation": "gelu_tanh", "limit": 1}], ids=["plain", "all"])
@pytest.mark.parametrize("how", COPIES)
def test_copies_compute_the_same(device, how, options):
    torch.compiler.reset()
    module = Experts(*SIZES, device=device, **options)
    twin = COPIES[how](module)
    for tokens in (20, 33):
        inputs = (*random_inputs(tokens, device), torch.randn(tokens, SIZES[1], device=device))
        assert_same_bits(results(twin, twin, *inputs), results(module, module, *inputs))


class Listed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts(*SIZES, bias=True, limit=1.0)

    def forward(self, hidden: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        return [self.experts(hidden, index, weights)]


def test_a_scripted_file_runs_in_a_new_process(tmp_path):
    assert_survives_saving("script", Listed(), random_inputs(), tmp_path)


def test_repr():
    printed = repr(Experts(*SIZES, bias=True, limit=7))
    assert printed == "Experts(6, 64, 48, bias=True, activation='silu', limit=7.0)"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_experts": 0}, ValueError, "num_experts must be positive, got 0"),
        ({"intermediate_size": -1}, ValueError, "intermediate_size must be positive, got -1"),
        ({"activation": "relu"}, ValueError, "activation must be one of silu, gelu, gelu_tanh, gpt_oss, got 'relu'"),
        ({"limit": float("nan")}, ValueError, "limit must be positive or None, got nan"),
        # What new_group returns to a rank outside the group.
        ({"process_group": -100}, TypeError, "process_group must be .* includes this rank.*, got -100"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        Experts(**{"num_experts": 2, "hidden_size": 8, "intermediate_size": 8, **change})


def test_bad_inputs():
    module, (hidden, index, weights) = Experts(*SIZES), random_inputs()
    with pytest.raises(ValueError, match=r"hidden must have shape \[T, 64\], got \[1, 20, 64\]"):
        module(hidden[None], index, weights)
    with pytest.raises(ValueError, match=r"hidden must have shape \[T, 64\], got \[20, 63\]"):
        module(hidden[:, 1:], index, weights)
    with pytest.raises(ValueError, match=r"top_k_weights must have top_k_index's shape \[20, 2\], got \[20, 1\]"):
        module(hidden, index, weights[:, :1])
