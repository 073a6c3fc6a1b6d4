"""Trains a small Llama on the bytes of Python's language reference with each recipe, and writes float8-loss.json."""

import argparse
import json
import multiprocessing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tilewright.nn import convert_to_float8
from tilewright.nn.float8.linear import RECIPES

from .report.float8 import loss_table

STEPS, BATCH, LENGTH, RATE = 500, 32, 256, 1e-3
STEPS_A_POINT = 10
SEEDS = 3  # one run's final loss is noisy
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


def train(recipe: str, seed: int) -> list[float]:
    """The mean loss of every few steps. The seed fixes the start and the batches."""
    torch.manual_seed(seed)
    model: Any = LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": 256, **SIZES}))
    if recipe != "bf16":
        convert_to_float8(model.model, recipe)
    model.cuda()
    windows = torch.tensor(list("".join(topics.values()).encode()), device="cuda").unfold(0, LENGTH, 1)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1, cycle_momentum=False)
    losses = []
    for starts in torch.randint(len(windows), (STEPS, BATCH)).cuda():
        tokens = windows[starts]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return [round(loss, 4) for loss in torch.stack(losses).view(-1, STEPS_A_POINT).mean(1).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.float8_loss", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use, and there is none")
    args.out.mkdir(parents=True, exist_ok=True)
    names = ["bf16", *RECIPES]
    with multiprocessing.get_context("spawn").Pool(SEEDS * len(names)) as pool:  # one run leaves the GPU mostly idle
        runs = {name: [pool.apply_async(train, (name, seed)) for seed in range(SEEDS)] for name in names}
        curves = {name: [run.get() for run in of_seeds] for name, of_seeds in runs.items()}
    print(loss_table(curves), end="")
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "losses": curves}
    (args.out / "float8-loss.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
