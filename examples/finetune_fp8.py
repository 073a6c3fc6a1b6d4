"""Fine-tunes a language model on a text file, in bf16 and in FP8, and plots the losses."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from options import add_device_option, positive
from tilewright.nn import convert_to_float8
from training_options import add_training_options

RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8"]


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: holds NUL characters, as UTF-16 does; save the file as UTF-8")
    return text.strip()


def draw_batches(tokens: Tensor, steps: int, batch: int, length: int) -> list[Tensor]:
    if len(tokens) < length:
        raise ValueError(f"the text must have at least --length = {length} tokens, got {len(tokens)}")
    windows = tokens.unfold(0, length, 1)
    starts = torch.randint(len(windows), (steps, batch), generator=torch.Generator().manual_seed(0))
    return [windows[chosen] for chosen in starts]


def train(model: Any, name: str, batches: list[Tensor], rate: float) -> tuple[list[float], float]:
    """Returns the losses, and the median seconds per step."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    losses, seconds = [], []
    for tokens in (progress := tqdm(batches, desc=name, unit="step", ascii=True)):
        start, tokens = time.perf_counter(), tokens.to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return losses, statistics.median(seconds)


def in_fp8(model: Any, recipe: str) -> Any:
    model = copy.deepcopy(model)
    # The logits are where rounding hurts most.
    return convert_to_float8(model, recipe, lambda layer, name: layer is not model.get_output_embeddings())


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name, linewidth=2.5 if name == "bf16" else 1)
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--recipe", choices=RECIPES, action="append", help="can be repeated; default: delayed")
    parser.add_argument("--steps", type=positive, default=100, help="default: %(default)s")
    parser.add_argument("--batch", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--length", type=positive, default=256, help="tokens in a sequence; default: %(default)s")
    add_training_options(parser, "fp8-loss.png", 5e-5)
    add_device_option(parser)
    args = parser.parse_args(argv)
    if args.length < 2:
        parser.error(f"--length must be at least 2, got {args.length}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        text = read_text(args.text)
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        batches = draw_batches(tokens, args.steps, args.batch, args.length)
        model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if args.length > (most := getattr(model.config, "max_position_embeddings", args.length)):
        sys.exit(f"error: --length must be at most the model's {most} positions, got {args.length}")
    if not any(type(layer) is torch.nn.Linear for layer in model.base_model.modules()):
        sys.exit(f"error: {args.model} has no torch.nn.Linear layers to convert")
    print(f"{len(tokens)} tokens, on {args.device}", flush=True)

    results = {"bf16": train(copy.deepcopy(model).to(args.device), "bf16", batches, args.rate)}
    for recipe in dict.fromkeys(args.recipe or ["delayed"]):
        results[f"FP8 {recipe}"] = train(in_fp8(model, recipe).to(args.device), recipe, batches, args.rate)
    last = max(1, args.steps // 10)
    print(f"\n{'':16}{'final loss':>12}{'ms per step':>14}")
    for name, (losses, seconds) in results.items():
        print(f"{name:16}{statistics.mean(losses[-last:]):12.4f}{1000 * seconds:14.1f}")
    plot({name: losses for name, (losses, _) in results.items()}, args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
