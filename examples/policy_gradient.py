"""Trains a language model with a policy gradient, and plots how far its sampler is from its trainer.

The model is rewarded for each token that it takes from its prompt. It trains as it comes, then batch-invariant.
"""

import argparse
import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from options import add_device_option, positive
from tilewright import batch_invariant
from tilewright.integrations.transformers import make_batch_invariant
from training_options import add_training_options

PROMPTS = [
    "The river froze in December, and",
    "To bake a loaf of bread you need flour, water, salt and a hot oven. First,",
    "A prime number is",
    "She missed the last train, so she walked home along the harbour, past",
]
RANDOM_MODEL = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
}


@dataclass(frozen=True)
class Step:
    reward: float
    difference: float  # the largest between a token's two log-probabilities
    equal: float  # the share of tokens with none


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def sample(model: Any, prompts: list[Tensor], length: int) -> tuple[Tensor, Tensor]:
    """Completions and their log-probabilities: token by token, from prompts that are padded at their starts."""
    tokens = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
    out = model.eval().generate(tokens.clamp(min=0), attention_mask=tokens >= 0, max_new_tokens=length)
    completions = out.sequences[:, -length:]
    return completions, log_probabilities(torch.stack(out.logits, 1), completions)


def score(model: Any, prompts: list[Tensor], completions: Tensor) -> Tensor:
    """The same log-probabilities with their gradient: in one pass, on sequences that are padded at their ends."""
    tokens = pad_sequence([torch.cat(pair) for pair in zip(prompts, completions, strict=True)], batch_first=True)
    logits, length = model.train()(tokens, use_cache=False).logits, completions.shape[1]
    predicting = [row[len(prompt) - 1 :][:length] for row, prompt in zip(logits, prompts, strict=True)]
    return log_probabilities(torch.stack(predicting), completions)


def train(model: Any, name: str, prompts: list[Tensor], args: argparse.Namespace) -> list[Step]:
    """REINFORCE, with the mean reward of a prompt's samples as their baseline."""
    torch.manual_seed(0)
    prompts = [prompt.to(args.device) for prompt in prompts for _ in range(args.samples)]
    masters = [parameter.detach().float() for parameter in model.parameters()]  # bf16 would lose small updates
    optimizer, steps = torch.optim.Adam(masters, args.rate, fused=True), []
    for _ in (progress := tqdm(range(args.steps), desc=name, unit="step", ascii=True)):
        completions, sampled = sample(model, prompts, args.length)
        scored = score(model, prompts, completions)
        rewards = torch.stack([torch.isin(*pair).float().mean() for pair in zip(completions, prompts, strict=True)])
        by_prompt = rewards.view(-1, args.samples)
        loss = -((by_prompt - by_prompt.mean(1, keepdim=True)).view(-1, 1) * scored).mean()
        for master, grad in zip(masters, torch.autograd.grad(loss, list(model.parameters())), strict=True):
            master.grad = grad.float()
        optimizer.step()
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.detach().copy_(master)
        differences = (scored.detach() - sampled).abs()
        steps.append(Step(rewards.mean().item(), differences.max().item(), (differences == 0).float().mean().item()))
        progress.set_postfix(reward=f"{steps[-1].reward:.2f}", difference=f"{steps[-1].difference:.2g}")
    return steps


def plot(runs: dict[str, list[Step]], args: argparse.Namespace) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    differences, rewards = figure.subplots(1, 2)
    for name, steps in runs.items():
        differences.plot(range(1, len(steps) + 1), [step.difference for step in steps], label=name)
        rewards.plot(range(1, len(steps) + 1), [step.reward for step in steps])
    differences.set(title="Sampler against trainer", xlabel="Step", ylabel="Largest difference in log-probability")
    rewards.set(title="Mean reward", xlabel="Step")
    differences.legend()
    figure.savefig(args.plot, dpi=110)


def load(args: argparse.Namespace) -> tuple[Any, list[Tensor]]:
    model: Any
    if args.random_weights:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3_moe", **RANDOM_MODEL), dtype=torch.bfloat16
        )
        prompts = [list(prompt.encode()) for prompt in PROMPTS]
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        prompts = AutoTokenizer.from_pretrained(args.model)(PROMPTS)["input_ids"]
    # The policy itself, whatever the checkpoint suggests, and with no end before --length.
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    return model.to(args.device), [torch.tensor(prompt) for prompt in prompts]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="a tiny mixture of experts in place of --model")
    parser.add_argument("--steps", type=positive, default=30, help="default: %(default)s")
    parser.add_argument("--samples", type=positive, default=8, help="of each prompt in a step; default: %(default)s")
    parser.add_argument("--length", type=positive, default=16, help="tokens in a sample; default: %(default)s")
    add_training_options(parser, "same-bits.png", 2e-5)
    add_device_option(parser)
    args = parser.parse_args(argv)
    if args.samples < 2:
        parser.error(f"--samples must be at least 2, got {args.samples}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        model, prompts = load(args)
        with batch_invariant():
            invariant = make_batch_invariant(copy.deepcopy(model))
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"error: {error}")
    runs = {"as it comes": train(model, "as it comes", prompts, args)}
    with batch_invariant():
        runs["batch-invariant"] = train(invariant, "batch-invariant", prompts, args)
    print(f"\n{'':16}{'last reward':>12}{'equal':>8}{'largest difference':>20}")
    for name, steps in runs.items():
        equal, largest = sum(step.equal for step in steps) / len(steps), max(step.difference for step in steps)
        print(f"{name:16}{steps[-1].reward:12.2f}{equal:8.0%}{largest:20.3g}")
    plot(runs, args)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
