"""The experts of FP8 checkpoints, against plain PyTorch on their dequantised weights."""

from functools import partial

import pytest
import torch
from torch.nn.functional import pad, silu
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

from tests.helpers.promises import assert_never_waits, assert_replays_in_graph
from tests.integrations.experts import (
    EXPERTS,
    assert_as_close_as_baseline,
    build_model,
    in_dtype,
    module_results,
    random_inputs,
)

WIDTH = 320  # the last block of scales is short
PROJECTIONS = ["gate_up_proj", "down_proj"]


def fp8_experts(device, inner=256, **quantization):
    """The module that transformers makes when it loads such a checkpoint, with random contents, frozen."""
    model = build_model("qwen3_moe", "cpu", hidden_size=WIDTH, moe_intermediate_size=inner, num_hidden_layers=1)
    finegrained_fp8.replace_with_fp8_linear(model, quantization_config=FineGrainedFP8Config(**quantization))
    module = model.model.layers[0].mlp.experts.to_empty(device=device).requires_grad_(False)
    for name in PROJECTIONS:
        weight, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
        weight.copy_(torch.randn(weight.shape) * 32)
        scale.copy_(2 ** (torch.rand(scale.shape) * 3 - 11))
    return module


def dequantized(module, name, dtype):
    weight, scale = getattr(module, name).float(), getattr(module, f"{name}_scale_inv").float()
    per_value = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : weight.shape[1], : weight.shape[2]]
    return (weight * per_value).to(dtype)


def through_fp8(rows, power_of_two):
    """Rounds each run of 128 values, scaled to fill E4M3. The gradient passes unchanged."""
    blocks = pad(rows.detach().float(), (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    scale = 448 / blocks.abs().amax(2, keepdim=True)
    scale = scale.log2().floor().exp2() if power_of_two else scale
    rounded = ((blocks * scale).to(torch.float8_e4m3fn).float() / scale).flatten(1)[:, : rows.shape[1]]
    return rounded.to(rows.dtype) + (rows - rows.detach())


def formula(module, hidden, index, weights, rounding=lambda rows: rows):
    out = torch.zeros_like(hidden)
    gate_up, down = (dequantized(module, name, hidden.dtype) for name in PROJECTIONS)
    for expert in range(EXPERTS):
        gate, up = (rounding(hidden) @ gate_up[expert].T).chunk(2, dim=1)
        rows = rounding(silu(gate) * up) @ down[expert].T
        out = out + rows * (weights * (index == expert)).sum(1, keepdim=True)
    return out


def assert_matches_formula(module, inputs, forward=None):
    """Rounding the activations to FP8 may cost as much as it does in plain PyTorch."""
    rounding = partial(through_fp8, power_of_two=module.down_proj_scale_inv.dtype == torch.float8_e8m0fnu)
    exact = module_results(module, *in_dtype(inputs, torch.float64), forward=partial(formula, module))
    baseline = module_results(module, *inputs, forward=partial(formula, module, rounding=rounding))
    actual = module_results(module, *inputs, forward=forward)
    assert_as_close_as_baseline(actual, exact, baseline, 0)
    # Had they been rounded in another way, the two results would be further from each other than from the exact one.
    assert (actual["out"] - baseline["out"]).double().norm() < 0.75 * (baseline["out"] - exact["out"]).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_values_and_gradients(device, scale_fmt, dtype):
    module = fp8_experts(device, scale_fmt=scale_fmt)
    inputs = random_inputs(device, dtype, 60, WIDTH, ids=(0, EXPERTS + 1))
    assert_matches_formula(module, inputs)
    with torch.no_grad():
        inferred = module(*inputs[:3])
    assert torch.equal(inferred, module_results(module, *inputs)["out"])


def test_compiles_to_one_graph(device):
    torch.compiler.reset()
    module, inputs = fp8_experts(device), random_inputs(device, torch.float32, 60, WIDTH)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_matches_formula(module, inputs, compiled)
    module.requires_grad_(True)
    with torch.no_grad():
        assert torch.equal(compiled(*inputs[:3]), module(*inputs[:3]))


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj_scale_inv"])
def test_a_gradient_of_the_weights_is_refused(name):
    module = fp8_experts("cpu")
    getattr(module, name).requires_grad_(True)
    out = module(*random_inputs("cpu", torch.float32, 5, WIDTH)[:3])
    with pytest.raises(NotImplementedError, match=r"FP8 experts; freeze them with requires_grad_\(False\)"):
        out.sum().backward()


@pytest.mark.parametrize("form", ["FP4", "blocks of 64", "one scale", "a scale each for a narrow gate and up"])
def test_other_weights_go_to_the_grouped_kernel_of_transformers(form, monkeypatch):
    options = {
        "blocks of 64": {"weight_block_size": (64, 64)},
        "one scale": {"weight_block_size": None},
        "a scale each for a narrow gate and up": {"inner": 64},
    }
    module, calls = fp8_experts("cpu", **options.get(form, {})), []
    if form == "FP4":
        module.down_proj = torch.nn.Parameter(module.down_proj.view(torch.int8), requires_grad=False)
    # That kernel needs a GPU and a download.
    registry = finegrained_fp8.FP8ExpertsInterface._global_mapping
    monkeypatch.setitem(registry, "grouped_mm", lambda *arguments: calls.append(arguments) or "its result")
    inputs = random_inputs("cpu", torch.float32, 5, WIDTH)[:3]
    assert module(*inputs) == "its result"
    assert [list(map(id, call)) for call in calls] == [[id(module), *map(id, inputs)]]


def test_static_scales_go_to_the_eager_experts_of_transformers(monkeypatch):
    module, scales_seen = fp8_experts("cpu", activation_scheme="static"), set()
    module.gate_up_proj_activation_scale.fill_(2.0)
    module.down_proj_activation_scale.fill_(3.0)

    def linear(rows, weight, scale, activation_scale):
        scales_seen.add(activation_scale.item())
        return rows.new_zeros(len(rows), len(weight))

    monkeypatch.setattr(module, "linear", linear)
    module(*random_inputs("cpu", torch.float32, 5, WIDTH)[:3])
    assert scales_seen == {2.0, 3.0}


def test_weights_that_are_no_longer_fp8():
    module, inputs = fp8_experts("cpu"), random_inputs("cpu", torch.float32, 20, WIDTH)[:3]
    expected = formula(module, *inputs)
    for name in PROJECTIONS:
        setattr(module, name, torch.nn.Parameter(dequantized(module, name, torch.float32)))
    torch.testing.assert_close(module(*inputs), expected)


def test_never_waits_and_replays_in_a_graph(gpu):
    module, inputs = fp8_experts(gpu), random_inputs(gpu, torch.bfloat16, 60, WIDTH)
    assert_never_waits(lambda: module_results(module, *inputs))
    with torch.no_grad():
        assert_replays_in_graph(lambda: [module(*inputs[:3])], lambda: inputs[1].random_(EXPERTS))
