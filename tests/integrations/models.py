"""Small random transformers models, and their comparison with eager attention."""

import copy
import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM

CPU = torch.device("cpu")
VOCABULARY = 96
WINDOW = 24
IGNORED = -100

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,  # scores spread enough for a wrong mask to show
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes to every expert, or a rounding error could change its route.
SETTINGS = {
    "llama": {"head_dim": 64},
    "mistral": {"head_dim": 128, "sliding_window": WINDOW},
    "gemma2": {"head_dim": 256, "query_pre_attn_scalar": 128, "attn_logit_softcapping": 2.0, **ALTERNATING},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2, **ALTERNATING},
    "qwen2_moe": {
        "use_sliding_window": True,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        **ALTERNATING,
    },
    # In a second random layer all tokens look alike, and dQ is a small difference of large terms.
    "bert": {"num_hidden_layers": 1},
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 2},
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]


def working_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def build(name, device=CPU, auto_class=AutoModelForCausalLM, **settings):
    config = AutoConfig.for_model(name, **{**COMMON, **SETTINGS.get(name, {}), **settings})
    model = auto_class.from_config(config, attn_implementation="tilewright", experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2.0)
        if name == "phimoe" and key.endswith("router.weight"):  # its mixing weights jump with the router's scores
            torch.nn.init.zeros_(parameter).requires_grad_(False)
    return model.to(device, working_dtype(device)).eval()


def with_eager_attention(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


def cache_argument(model, cache):
    """Its name depends on the version of transformers."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def random_tokens(batch, length, device=CPU):
    return torch.randint(1, VOCABULARY, (batch, length)).to(device)


def padding_mask(length, gaps, device=CPU):
    """`gaps` lists each row's ranges of padding."""
    mask = torch.ones(len(gaps), length, dtype=torch.long)
    for row, ranges in zip(mask, gaps, strict=True):
        for start, end in ranges:
            row[start:end] = 0
    return mask.to(device)


def packed_positions(lengths, device=CPU):
    """`lengths` lists each row's sequences."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths]).to(device)


def gradients(model, loss):
    parameters = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {key: gradient for key, gradient in zip(parameters, found, strict=True) if gradient is not None}


def assert_matches_eager(model, run, run_eager=None):
    """`run(model)` returns tensors by name. Each may be twice as far from eager float32 as eager in its dtype is.

    Norms of whole tensors are steady from one seed to the next. The allowance covers tensors so small that eager
    attention is close by luck.
    """
    run_eager = run_eager or run
    exact = run_eager(with_eager_attention(model).float())
    baseline = exact if model.dtype == torch.float32 else run_eager(with_eager_attention(model))
    actual = run(model)
    assert model.config._attn_implementation == "tilewright" and actual.keys() == exact.keys()

    def size(tensor):
        return tensor.detach().double().norm().item()

    for key, expected in exact.items():
        if key.endswith(("key.bias", "router.bias")):  # sums that cancel, and leave mostly rounding errors
            continue
        in_bfloat16 = 2**-3 if 1 < expected.numel() < 32 else 2**-8
        allowance = 1e-4 if model.dtype == torch.float32 else in_bfloat16
        error, limit = size(actual[key] - expected), 2 * size(baseline[key] - expected) + allowance * size(expected)
        assert error <= limit, f"{key}: the error is {error:.3g} of {size(expected):.3g}, above {limit:.3g}"
