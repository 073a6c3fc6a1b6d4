"""Trains a small Llama, or a mixture of experts, on the bytes of Python's library with and without FP8."""

import argparse
import json
import multiprocessing
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilewright.integrations.transformers import register
from tilewright.nn import convert_to_float8
from tilewright.nn.float8.linear import RECIPES

from .report.float8 import STEPS_A_POINT, loss_table

STEPS, BATCH, LENGTH, RATE = 500, 32, 256, 1e-3
SEEDS = 3  # one run's final loss is noisy
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "output_router_logits": True}
# The architecture, its further settings, and its recipes.
MODELS = {"llama": ("llama", {}, RECIPES), "moe": ("qwen3_moe", EXPERTS, ("blockwise",))}


def text() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def train(name: str, recipe: str, seed: int) -> list[float]:
    """The mean loss of every few steps. The seed fixes the start and the batches."""
    register()
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    architecture, settings, _ = MODELS[name]
    config = AutoConfig.for_model(architecture, vocab_size=256, num_key_value_heads=4, **SIZES, **settings)
    model: Any = AutoModelForCausalLM.from_config(
        config, attn_implementation="tilewright", experts_implementation="tilewright"
    )
    if recipe != "bf16":
        warnings.filterwarnings("ignore", ".*too narrow to gain")
        convert_to_float8(model.model, recipe)
    model.cuda()
    windows = torch.frombuffer(bytearray(text()), dtype=torch.uint8).cuda().long().unfold(0, LENGTH, 1)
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
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use, and there is none")
    args.out.mkdir(parents=True, exist_ok=True)
    names = ["bf16", *MODELS[args.model][2]]
    with multiprocessing.get_context("spawn").Pool(SEEDS * len(names)) as pool:  # one run leaves the GPU mostly idle
        runs = {name: [pool.apply_async(train, (args.model, name, seed)) for seed in range(SEEDS)] for name in names}
        curves = {name: [run.get() for run in of_seeds] for name, of_seeds in runs.items()}
    print(loss_table(curves), end="")
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "losses": curves}
    (args.out / f"float8-loss-{args.model}.json").write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
