"""What batch invariance costs: steps of Qwen3-8B's first layers, and decoding's attention alone."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import batch_invariant

from . import decoding
from .graphs import GraphCase
from .harness import Case, Run

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "vocab_size": 151936}
LAYERS, KEY_HEADS, HEAD_DIM = 4, 8, 128
ATTENTION = ("1x4k", "1x32k", "5x11k", "16x32k", "64x2k")  # of decoding's workloads


def under_the_switch(function: Callable[..., Any], *arguments: Any) -> Any:
    with batch_invariant():
        return function(*arguments)


def model_case(step_of: Callable[[Any], Run], tokens: int, passes: int, shape: str, device: torch.device) -> Case:
    from transformers import AutoModelForCausalLM, Qwen3Config

    from tilewright.integrations.transformers import make_batch_invariant, register

    register()
    config = Qwen3Config(num_hidden_layers=LAYERS, num_key_value_heads=KEY_HEADS, head_dim=HEAD_DIM, **QWEN3_8B)  # type: ignore[arg-type]
    with device:
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="tilewright")
    with batch_invariant():
        converted = step_of(make_batch_invariant(copy.deepcopy(plain, {id(each): each for each in plain.parameters()})))
    weights = plain.num_parameters(exclude_embeddings=True)
    return Case(
        ours=partial(under_the_switch, converted),
        peers={"default": step_of(plain)},
        precision="bf16",
        bytes_moved=2 * weights,
        flops=2 * passes * weights * tokens,
        shape=f"Qwen3-8B, {LAYERS} layers, {shape}",
        variants={"switch off": converted},
        tolerance=0.05,
    )


def training_case(batch: int, length: int, device: torch.device) -> Case:
    tokens = torch.randint(QWEN3_8B["vocab_size"], (batch, length), device=device)

    def step(model: Any) -> list[Tensor]:
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        return [loss.detach(), torch.autograd.grad(loss, list(model.parameters()))[1]]

    return model_case(lambda model: partial(step, model), batch * length, 3, f"B={batch} S={length}", device)


def decoding_case(batch: int, keys: int, device: torch.device) -> Case:
    from transformers import StaticCache

    with device:
        tokens, positions = torch.randint(QWEN3_8B["vocab_size"], (batch, 1)), torch.full((batch, 1), keys - 1)
        past = torch.randn(LAYERS, 2, batch, KEY_HEADS, keys - 1, HEAD_DIM, dtype=torch.bfloat16)

    def step_of(model: Any) -> Run:
        cache: Any = StaticCache(model.config, max_cache_len=keys)
        for index, (k, v) in enumerate(past):
            cache.update(k, v, index)

        @torch.no_grad()
        def step() -> list[Tensor]:
            logits = model(tokens, position_ids=positions, past_key_values=cache).logits
            torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)  # for the next call
            return [logits]

        return step

    return replace(model_case(step_of, batch, 1, f"B={batch} Sk={keys}", device), in_graph=True)


def attention_case(workload: decoding.Workload, device: torch.device) -> GraphCase:
    case = decoding.make_case(workload, device)
    ours = partial(under_the_switch, case.ours)
    return replace(case, ours=ours, peers={"default": case.ours}, variants={}, alternatives={})


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | GraphCase]]]:
    """Names, each with a function that makes its tensors."""
    if device.type != "cuda":
        return
    yield "invariant/train", partial(training_case, 2, 4096, device)
    for batch in (32, 1):
        yield f"invariant/decode/{batch}", partial(decoding_case, batch, 2048, device)
    for name in ATTENTION:
        yield f"invariant/attention/{name}", partial(attention_case, decoding.WORKLOADS[name], device)
