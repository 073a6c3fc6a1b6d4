"""Every log-probability that transformers samples with is that of the training pass, bit for bit."""

import copy
import pickle

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
)

from tests.helpers.promises import assert_same_bits
from tests.integrations.models import COMMON, cache_argument, gradients, packed_positions, padding_mask, random_tokens
from tilewright import batch_invariant
from tilewright.integrations.transformers import make_batch_invariant

STEPS = 4
ALTERNATING = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 8}
SETTINGS = {
    "llama": {"head_dim": 64},
    "qwen3": {"head_dim": 128, "use_sliding_window": True, **ALTERNATING, "sliding_window": 300},
    "qwen3_moe": {"head_dim": 128, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "gpt_oss": {"head_dim": 64, **EXPERTS, **ALTERNATING},
}
OTHERS = {"mistral": {"sliding_window": 100}, "mixtral": EXPERTS, "qwen2": {}}
every_model = pytest.mark.parametrize("name", SETTINGS)


def plain_model(name, device, dtype=torch.bfloat16, **settings):
    config = AutoConfig.for_model(name, **COMMON | (SETTINGS | OTHERS).get(name, {}) | settings)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=dtype
    )
    for key, parameter in model.named_parameters():
        if parameter.dim() == 1 or key.endswith("bias"):
            torch.nn.init.normal_(parameter, mean=float(key.endswith(("weight", "sinks"))), std=0.2)
    return model.to(device).eval()


def model_of(*arguments, **settings):
    return make_batch_invariant(plain_model(*arguments, **settings))


def prompts_of(batch, device):
    longest = 4200 if device.type == "cuda" else 420
    lengths = [longest, 1, 97, *torch.randint(2, longest if batch < 10 else longest // 6, [batch]).tolist()][:batch]
    return [random_tokens(1, length, device)[0] for length in lengths]


def trained_logits(model, prompts, completions):
    """Of a pass with gradients on all sequences, padded at their ends."""
    rows = [torch.cat(pair) for pair in zip(prompts, completions, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logits = model.train()(
        tokens,
        attention_mask=torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        use_cache=False,
    ).logits
    assert logits.requires_grad and logits.isfinite().all()
    model.eval()
    return torch.stack(
        [row[len(prompt) - 1 :][:STEPS] for row, prompt in zip(logits.detach(), prompts, strict=True)]
    ).float()


def generated(model, prompts, **options):
    tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    options = {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True} | options
    out = model.generate(tokens, attention_mask=tokens > 0, max_new_tokens=STEPS, do_sample=True, **options)
    return out.sequences[:, -STEPS:], torch.stack(out.logits, 1)


def assert_generate_matches(model, prompts, **options):
    completions, logits = generated(model, prompts, **options)
    expected = trained_logits(model, prompts, completions)
    assert_same_bits([logits, logits.log_softmax(-1)], [expected, expected.log_softmax(-1)])


def skip_some_on_the_cpu(device, batch, dtype):
    if device.type == "cpu" and (batch == 64 or dtype == torch.float16):
        pytest.skip("the CPU's kernels do not change with these")


@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("batch", "cache"), [(1, "dynamic"), (7, "dynamic"), (7, "static"), (64, "dynamic")])
def test_generate(device, name, dtype, batch, cache):
    skip_some_on_the_cpu(device, batch, dtype)
    assert_generate_matches(model_of(name, device, dtype), prompts_of(batch, device), cache_implementation=cache)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_families(device, name):
    assert_generate_matches(model_of(name, device), prompts_of(3, device))


@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [1, 7, 64])
def test_generate_batch(device, name, dtype, batch):
    """Pieces of prompts and decoding mix in its steps. It takes the logarithm of a softmax."""
    skip_some_on_the_cpu(device, batch, dtype)
    model, prompts = model_of(name, device, dtype), prompts_of(batch, device)
    sampling = GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=400, max_batch_tokens=len(prompts[0]) // 3, return_logprobs=True)
    results = model.generate_batch(
        [prompt.tolist() for prompt in prompts], sampling, batching, progress_bar=False
    ).values()
    completions = torch.tensor([result.generated_tokens for result in results], device=device)
    expected = trained_logits(model, prompts, completions).softmax(-1).gather(2, completions[..., None])[..., 0].log()
    assert_same_bits([torch.tensor([result.logprobs for result in results], device=device)], [expected])


def test_without_the_switch_they_differ(gpu):
    model, prompts = model_of("llama", gpu), prompts_of(3, gpu)
    with batch_invariant(False), pytest.raises(AssertionError):
        assert_generate_matches(model, prompts)


@every_model
@pytest.mark.parametrize("cache", ["sliding", "whole", "static"])
@torch.no_grad()
def test_a_prompt_in_pieces(device, name, cache):
    model, tokens = model_of(name, device), random_tokens(2, 700, device)
    mask, logits = padding_mask(700, [[], [(0, 77)]], device), []
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    caches = {
        "sliding": DynamicCache(config=model.config),
        "whole": DynamicCache(),
        "static": StaticCache(model.config, max_cache_len=900),
    }
    for start, end in [(0, 90), (90, 91), (91, 430), (430, 431), (431, 436), (436, 700)]:
        inputs = {
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
            **cache_argument(model, caches[cache]),
        }
        logits.append(model(tokens[:, start:end], **inputs).logits)
    first, second = torch.cat(logits, 1)
    assert_same_bits([first, second[77:]], [model(row[None]).logits[0] for row in (tokens[0], tokens[1, 77:])])


@every_model
@pytest.mark.parametrize("how", ["position_ids", "cu_seq_lens"])
def test_packed_sequences(device, name, how):
    model, lengths = model_of(name, device), [37, 450, 1, 200]
    tokens, options = random_tokens(1, sum(lengths), device), {}
    if how == "cu_seq_lens":
        bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        options = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 450, "max_length_k": 450}
    packed = model(tokens, position_ids=packed_positions([lengths], device), use_cache=False, **options).logits
    assert_same_bits(list(packed.split(lengths, 1)), [model(each).logits for each in tokens.split(lengths, 1)])


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_a_compiled_training_pass(device, name):
    torch.compiler.reset()
    model, tokens = (
        model_of(
            name, device, num_hidden_layers=1, **({"layer_types": ["sliding_attention"]} if name == "gpt_oss" else {})
        ).train(),
        random_tokens(2, 300, device),
    )
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    actual, expected = (each(tokens, labels=tokens, use_cache=False) for each in (compiled, model))
    assert_same_bits([actual.logits], [expected.logits])
    for ours, eager in zip(*(gradients(model, each.loss).values() for each in (actual, expected)), strict=True):
        assert (ours - eager).norm() <= 0.05 * eager.norm()


def test_generate_that_compiles_and_replays_graphs(hopper):
    torch.compiler.reset()
    assert_generate_matches(
        model_of("gpt_oss", hopper), prompts_of(3, hopper), cache_implementation="static", disable_compile=False
    )


@pytest.mark.parametrize("name", [*SETTINGS, *OTHERS])
def test_the_model_is_the_same_function_with_the_same_parameters(name):
    plain, tokens = plain_model(name, "cpu", torch.float32), random_tokens(2, 130)
    model = copy.deepcopy(plain)
    parameters = list(map(id, model.parameters()))
    assert (
        make_batch_invariant(make_batch_invariant(model)) is model and list(map(id, model.parameters())) == parameters
    )
    assert model.state_dict().keys() == plain.state_dict().keys()
    actual, expected = (each(tokens, labels=tokens) for each in (model, plain))
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(gradients(model, actual.loss), gradients(plain, expected.loss), atol=1e-4, rtol=1e-3)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits([twin(tokens).logits], [actual.logits])


def with_a_layer_norm(model):
    model.model.layers[1].input_layernorm = torch.nn.LayerNorm(64)


def with_another_forward(model):
    model.lm_head.forward = lambda x: x


@pytest.mark.parametrize(
    ("name", "settings", "change", "message"),
    [
        ("gemma2", {}, None, "'model.rotary_emb', a Gemma2RotaryEmbedding: it serves the language models of GptOss"),
        ("llama", {"hidden_act": "gelu"}, None, "'model.layers.1.mlp', a LlamaMLP: its activation must be SiLU"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            None,
            "'model.rotary_emb'.*longest",
        ),
        ("llama", {}, with_a_layer_norm, "'model.layers.1.input_layernorm', a LayerNorm: its computation is not known"),
        ("llama", {}, with_another_forward, "'lm_head', a Linear: its forward has been replaced"),
    ],
)
def test_it_names_the_module_that_it_cannot_serve_and_changes_nothing(name, settings, change, message):
    model = plain_model(name, "cpu", **settings)
    if change:
        change(model)
    before = list(map(type, model.modules()))
    with pytest.raises(NotImplementedError, match=f"cannot serve the module {message}"):
        make_batch_invariant(model)
    assert list(map(type, model.modules())) == before and model.config._attn_implementation == "eager"


def test_attention_that_would_leave_our_kernels_raises():
    model, tokens = model_of("gpt_oss", "cpu"), random_tokens(1, 9)
    with pytest.raises(NotImplementedError, match="under batch_invariant, since it has no kernel for 4-D masks"):
        model(tokens, attention_mask=torch.zeros(1, 1, 9, 9, dtype=torch.bfloat16))
    with pytest.raises(NotImplementedError, match="padding holes in a sliding window under batch_invariant"):
        model(tokens, attention_mask=padding_mask(9, [[(3, 5)]]))
