"""An MLP block, and the first layers of real models, with each FP8 recipe beside bfloat16. Nothing is compiled."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilewright._timing import median_microseconds
from tilewright.nn import convert_to_float8
from tilewright.nn.float8.linear import RECIPES

from .harness import Case, Row, Run, peak_extra_bytes

# Tokens, and the block's outer and inner width.
SIZES = {
    "llama-8b": (16384, 4096, 14336),
    "llama-8b-4k": (4096, 4096, 14336),
    "llama-8b-odd": (16001, 4096, 14336),
    "llama-1b": (16384, 2048, 8192),
    "llama-135m": (16384, 576, 1536),
}
ON_CPU = {"llama-135m": (64, 576, 1536)}
# The architecture, a sequence's tokens, and the sizes in MODEL_SIZES.
MODEL_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
MODELS = {
    "llama-8b": ("llama", 4096, (4, 4096, 14336, 32, 128256)),
    "qwen3-1.7b": ("qwen3", 4096, (8, 2048, 6144, 16, 151936)),
}
MODELS_ON_CPU = {"tiny": ("qwen3", 32, (2, 128, 256, 8, 256))}


class Block(torch.nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(silu(self.gate(x)) * self.up(x))


def block_case(tokens: int, width: int, inner: int, device: torch.device) -> Case:
    with device:
        block = Block(width, inner).bfloat16()
        x, grad = (torch.randn(tokens, width, dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()

    def step(model: torch.nn.Module) -> Run:
        return lambda: list(torch.autograd.grad(model(x), [x, *model.parameters()], grad))

    warnings.filterwarnings("ignore", ".*too narrow to gain")  # which the narrowest block is there to show
    steps = {recipe: step(convert_to_float8(copy.deepcopy(block), recipe)) for recipe in RECIPES}
    return Case(steps["delayed"], {"bf16": step(block)}, "fp8", 0, 0, f"T={tokens} H={width} I={inner}", steps)


def model_case(
    architecture: str, length: int, sizes: tuple[int, ...], device: torch.device, head: bool = False
) -> Case:
    """A step on two sequences, of which only the loss is checked. It converts the blocks, and maybe the `head`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(architecture, num_key_value_heads=8, **dict(zip(MODEL_SIZES, sizes, strict=True)))
    with device:
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (2, length))

    def step(model: Any) -> list[Tensor]:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        torch.autograd.grad(loss, list(model.parameters()))
        return [loss.detach()]

    def converted(recipe: str) -> Run:
        model = copy.deepcopy(plain, {id(parameter): parameter for parameter in plain.parameters()})
        convert_to_float8(model if head else model.model, recipe)
        return partial(step, model)

    steps = {recipe: converted(recipe) for recipe in RECIPES}
    shape = f"{architecture}, {sizes[0]} layers, T={2 * length} H={sizes[1]} I={sizes[2]}{', and its head' * head}"
    return Case(steps["delayed"], {"bf16": partial(step, plain)}, "fp8", 0, 0, shape, steps)


def measure(name: str, case: Case, device: torch.device, rounds: int, rest: bool) -> Row:
    for recipe, step in case.variants.items():
        step()  # the second step is the first with a history
        for actual, expected in zip(step(), case.peers["bf16"](), strict=True):
            if not (error := float((actual - expected).norm() / expected.norm())) < 0.15:
                raise AssertionError(f"{name}: a result of the {recipe} recipe differs from bf16's by {error:.0%}")
    steps = case.peers | case.variants
    times = {who: round(us, 1) for who, us in median_microseconds(steps, device, rounds, rest).items()}
    row: Row = {"case": name, "shape": case.shape, "us": times["delayed"], "peers": {"bf16": times.pop("bf16")}}
    row["variants"] = times
    if device.type == "cuda":
        row["peak_bytes"], row["peer_peak_bytes"] = map(peak_extra_bytes, (case.ours, case.peers["bf16"]))
    return row


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Names, each with a function that makes its tensors."""
    for name, sizes in (SIZES if device.type == "cuda" else ON_CPU).items():
        yield f"float8/{name}", partial(block_case, *sizes, device)
    for name, model in (MODELS if device.type == "cuda" else MODELS_ON_CPU).items():
        yield f"float8/model-{name}", partial(model_case, *model, device)
    if device.type == "cuda":
        yield "float8/whole-llama-8b", partial(model_case, *MODELS["llama-8b"], device, head=True)
