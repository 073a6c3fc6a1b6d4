"""experts_implementation="tilewright" against transformers' eager experts."""

import importlib
import inspect
from functools import partial

import pytest
import torch
from torch.nn.functional import silu
from transformers import PretrainedConfig
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

from tests.helpers.operators import Operators
from tests.helpers.promises import assert_never_waits, assert_replays_in_graph, assert_same_bits
from tests.integrations.experts import (
    EXPERTS,
    INNER,
    SETTINGS,
    WIDTH,
    assert_as_close_as_baseline,
    build_model,
    in_dtype,
    module_results,
    random_inputs,
    with_eager_experts,
)
from tests.integrations.models import gradients, random_tokens
from tilewright.nn import convert_to_float8

ALLOWANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-9}
both_dtypes = pytest.mark.parametrize("dtype", ALLOWANCE, ids=["float32", "bfloat16"])


def assert_path(run, fused):
    with torch.no_grad(), Operators() as called:
        run()
    assert called.names == ({"moe_experts"} if fused else {"moe_dispatch", "segment_matmul", "moe_combine"})


def loss_and_gradients(model, tokens, autocast=False, forward=None):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        output = (model if forward is None else forward)(input_ids=tokens, labels=tokens, use_cache=False)
    # As one vector: the gradient of a small tensor, such as the attention sinks, is too noisy to compare alone.
    found = gradients(model, output.loss)
    of_experts = {key: found.pop(key) for key in list(found) if ".experts." in key}
    others = torch.cat([gradient.flatten() for gradient in found.values()])
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), "others": others, **of_experts}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", SETTINGS)
def test_models_match_eager_experts(device, name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    # In bfloat16 every token goes to every expert, or a rounding error could change its route.
    model = build_model(name, device, dtype, top_k=2 if precision == "float32" else EXPERTS)
    tokens = random_tokens(3, 40, device)
    run = partial(loss_and_gradients, tokens=tokens, autocast=precision == "autocast")
    exact = loss_and_gradients(with_eager_experts(model).float(), tokens)
    allowance = 1e-4 if precision == "float32" else 2**-8
    assert_as_close_as_baseline(run(model), exact, run(with_eager_experts(model)), allowance)
    assert_path(lambda: model(tokens), fused=True)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_models_compile_to_one_graph(device, name):
    torch.compiler.reset()
    model, tokens = build_model(name, device, num_hidden_layers=1), random_tokens(2, 20, device)
    actual = loss_and_gradients(model, tokens, forward=torch.compile(model, fullgraph=True, backend="eager"))
    exact = loss_and_gradients(with_eager_experts(model), tokens)
    assert_as_close_as_baseline(actual, exact, exact, 1e-4)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_sends_a_token_to_its_own_experts_alone(device, top_k):
    model, tokens = build_model("llama4_text", device, top_k=top_k), random_tokens(2, 20, device)
    actual = loss_and_gradients(model, tokens)
    assert_path(lambda: model(tokens), fused=True)
    model.set_experts_implementation("eager")
    with Operators() as called:
        exact = loss_and_gradients(model, tokens)
    assert not called.names
    assert_as_close_as_baseline(actual, exact, exact, 1e-4)
    model.set_experts_implementation("tilewright")
    assert_path(lambda: model(tokens), fused=True)


@pytest.mark.parametrize("name", [*SETTINGS, "llama4_text"])
def test_conversion_to_float8_reaches_the_experts(device, name):
    model, tokens = build_model(name, device, top_k=EXPERTS), random_tokens(2, 40, device)
    exact, eager = loss_and_gradients(model, tokens), with_eager_experts(model)
    with pytest.warns(UserWarning, match="converted nothing"):
        convert_to_float8(eager, "blockwise", lambda _, name: name.endswith("experts"))
    convert_to_float8(model, "blockwise", lambda _, name: name.endswith("experts"))
    for key, actual in loss_and_gradients(model, tokens).items():
        if key.endswith("_proj"):
            assert 0.005 < (actual - exact[key]).norm() / exact[key].norm() < 0.25, key


def test_a_loaded_model_switches_and_generates(tmp_path):
    eager, tokens = with_eager_experts(build_model("qwen3_moe", "cpu")), random_tokens(2, 5)
    eager.save_pretrained(tmp_path)
    expected = eager.generate(tokens, max_new_tokens=4)
    eager.set_experts_implementation("tilewright")
    for model in (eager, type(eager).from_pretrained(tmp_path, experts_implementation="tilewright")):
        assert_path(partial(model, tokens), fused=True)
        assert torch.equal(model.generate(tokens, max_new_tokens=4), expected)


class AnyExperts(torch.nn.Module):
    """Experts of any form that transformers' flags describe. The eager pass gives every expert all the tokens."""

    def __init__(self, config, act_fn, has_gate=True, has_bias=False, is_transposed=False, **flags):
        super().__init__()
        self.act_fn, self.first = act_fn, "gate_up_proj" if has_gate else "up_proj"
        for name, rows, columns in ((self.first, INNER * (1 + has_gate), WIDTH), ("down_proj", WIDTH, INNER)):
            weight = torch.randn(EXPERTS, *((columns, rows) if is_transposed else (rows, columns))) / columns**0.5
            setattr(self, name, torch.nn.Parameter(weight))
            if has_bias:
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(EXPERTS, rows)))
        self.norm = torch.nn.Parameter(torch.randn(EXPERTS, WIDTH)) if flags.get("has_post_expert_norm") else None

    def _apply_post_expert_norm(self, rows, expert_ids):
        # Unlike indexing, an embedding refuses negative ids.
        return torch.rms_norm(rows, [WIDTH], eps=1e-3) * torch.nn.functional.embedding(expert_ids, self.norm)

    def project(self, name, expert, rows):
        weight = getattr(self, name)[expert]
        product = rows @ (weight if self.is_transposed else weight.T)
        return product + getattr(self, f"{name}_bias")[expert] if self.has_bias else product

    def forward(self, hidden, index, weights):
        out = torch.zeros_like(hidden)
        for expert in range(EXPERTS):
            rows = self.project(self.first, expert, hidden)
            if not self.is_concatenated:
                rows = rows.unflatten(1, (INNER, 2)).mT.flatten(1)
            rows = self.project("down_proj", expert, self._apply_gate(rows) if self.has_gate else self.act_fn(rows))
            if self.norm is not None:
                rows = self._apply_post_expert_norm(rows, torch.full_like(index[:, 0], expert))
            out = out + rows * (weights * (index == expert)).sum(1, keepdim=True)
        return out


class ShiftedSiLU(torch.nn.SiLU):
    def forward(self, x):
        return silu(x) + 1


def swapped_gate(self, rows):
    return rows[:, :INNER] * silu(rows[:, INNER:])


def any_experts(act_fn="silu", gate=None, **flags):
    if not flags.keys() <= inspect.signature(use_experts_implementation).parameters.keys():
        pytest.skip("needs a later transformers")
    # The decorator changes the class that it is given.
    experts_class = type("Experts", (AnyExperts,), {"_apply_gate": gate} if gate else {})
    config = PretrainedConfig(experts_implementation="tilewright")
    act_fn = ACT2FN[act_fn] if isinstance(act_fn, str) else act_fn
    return use_experts_implementation(experts_class, **flags)(config, act_fn, **flags)


FUSED = {
    "plain": {},
    "biases": {"has_bias": True},
    "transposed": {"is_transposed": True},
    "transposed with biases": {"is_transposed": True, "has_bias": True},
    "interleaved": {"is_concatenated": False, "has_bias": True},
    "silu as a function": {"act_fn": silu},
    **{name: {"act_fn": name} for name in ["swish", "gelu", "gelu_pytorch_tanh", "gelu_new"]},
}
COMPOSED = {
    "another activation, transposed and interleaved": {
        "act_fn": "relu",
        "is_transposed": True,
        "is_concatenated": False,
    },
    "no gate": {"has_gate": False, "has_bias": True, "act_fn": "relu2"},
    "no gate but silu": {"has_gate": False},
    "norm": {"has_post_expert_norm": True},
    "another activation": {"act_fn": "quick_gelu"},
    "a subclass of silu": {"act_fn": ShiftedSiLU()},
    "its own gate": {"gate": swapped_gate},
}
FORMS = FUSED | COMPOSED


def assert_module_matches_eager(module, inputs, fused):
    eager = with_eager_experts(module)
    exact = module_results(with_eager_experts(module).double(), *in_dtype(inputs, torch.float64))
    actual, baseline = module_results(module, *inputs), module_results(eager, *inputs)
    assert_as_close_as_baseline(actual, exact, baseline, ALLOWANCE[inputs[0].dtype])
    assert_path(lambda: module(*inputs[:3]), fused)


@both_dtypes
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_module(device, form, dtype):
    # Expert parallelism marks another rank's experts with the id that follows its own.
    inputs = random_inputs(device, dtype, ids=(-1, EXPERTS + 1))
    assert_module_matches_eager(any_experts(**FORMS[form]).to(device, dtype), inputs, form in FUSED)


def test_a_gate_set_on_the_instance(device):
    module = any_experts().to(device)
    module._apply_gate = partial(swapped_gate, None)
    assert_module_matches_eager(module, random_inputs(device, torch.float32), fused=False)


@pytest.mark.parametrize(
    ("model", "name", "fused"),
    [
        ("deepseek_v4", "DeepseekV4Experts", True),
        ("glm5_next", "Glm5NextTextExperts", True),
        ("hy_v4", "HYV4Experts", True),
        ("hy_v4_vl", "HYV4VLExperts", True),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", False),
    ],
)
def test_gates_with_a_limit(device, model, name, fused):
    if importlib.util.find_spec(f"transformers.models.{model}") is None:
        pytest.skip("needs a later transformers")
    experts_class = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "moe_intermediate_size": INNER}
    gate = {"hidden_act": "gelu", "swiglu_limit": 0.75, "swiglu_alpha": 1.7}
    config = PretrainedConfig(num_local_experts=EXPERTS, experts_implementation="tilewright", **sizes, **gate)
    module = experts_class(config).to(device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    assert_module_matches_eager(module, random_inputs(device, torch.float32), fused)


@pytest.mark.parametrize("form", ["biases", "transposed with biases"])
def test_autocast_keeps_the_dtype_of_the_input(device, form):
    module, inputs = any_experts(**FORMS[form]).to(device), random_inputs(device, torch.float32)
    actual = module_results(module, *inputs, forward=torch.autocast(device.type, torch.bfloat16)(module.forward))
    exact = module_results(with_eager_experts(module), *inputs)
    rounded = module_results(with_eager_experts(module).bfloat16(), *in_dtype(inputs, torch.bfloat16))
    assert_as_close_as_baseline(actual, exact, {key: tensor.float() for key, tensor in rounded.items()}, 0)
    assert (actual["out"] - exact["out"]).norm() > 2**-11 * exact["out"].norm(), "the products ran in float32"


@pytest.mark.parametrize("form", ["biases", "interleaved", "norm"])
def test_modules_compile_for_any_number_of_tokens(device, form):
    torch.compiler.reset()
    module = any_experts(**FORMS[form]).to(device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (30, 41):
        inputs = random_inputs(device, torch.float32, tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = module_results(module, *inputs, forward=compiled)
        exact = module_results(with_eager_experts(module), *inputs)
        assert_as_close_as_baseline(actual, exact, exact, 1e-5)


@pytest.mark.parametrize("form", ["plain", "transposed"])
def test_no_tokens(device, form):
    module = any_experts(**FORMS[form]).to(device)
    inputs = random_inputs(device, torch.float32, tokens=0)
    actual, expected = (module_results(each, *inputs) for each in (module, with_eager_experts(module)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["biases", "interleaved", "norm"])
def test_never_waits_and_replays_in_a_graph(gpu, form):
    module = any_experts(**FORMS[form]).to(gpu, torch.bfloat16)
    if module.norm is not None:
        module.norm.requires_grad_(False)  # the gradient of an embedding is torch's affair
    inputs = random_inputs(gpu, torch.bfloat16)

    def train():
        return list(module_results(module, *inputs).values())

    assert_same_bits(train(), train())
    assert_never_waits(train)
    with torch.no_grad():
        assert_replays_in_graph(lambda: [module(*inputs[:3])], lambda: inputs[1].random_(EXPERTS))
