"""`generate` itself on a full-size file of random weights, beside transformers' loop over the same layers."""

import gc
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

from tilewright.generation import Model, load
from tilewright.integrations.gguf import from_gguf

from .graphs import environment
from .harness import Row, copy_bytes_per_us

PEER = "transformers' generate"
CONTEXTS = [128, 1024, 2048, 4096, 8192, 16384, 32768]
# By a part of a kernel's name.
STAGES = {
    "mat_vec": "Projections",
    "short_kernel": "Norms, gates and rotations",
    "delta::": "Convolution and delta rule",
    "attention::": "RoPE and attention",
    "": "Embedding and choice of the token",
}


@dataclass
class Case:
    model: str
    prompt_tokens: int
    steps: int  # to time after the first token; with none, the time is that to the first token
    sequences: int = 1
    in_detail: bool = False


@dataclass
class Loaded:
    folder: tempfile.TemporaryDirectory[str]
    path: Path
    ours: Model
    peer: Any
    figures: Row


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@lru_cache(maxsize=1)
def loaded(name: str, device: torch.device) -> Loaded:
    from .random_model import MODELS, write_model

    folder = tempfile.TemporaryDirectory()
    write_model(path := Path(folder.name, "model.gguf"), MODELS[name])
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    reserved, resident, done = torch.cuda.memory_reserved(), [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            resident.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = load(path, device)
    done.set()
    figures = {
        "file_bytes": path.stat().st_size,
        "load_seconds": round(time.perf_counter() - start, 2),
        "host_bytes": max(resident) - resident[0],
        "device_bytes": torch.cuda.max_memory_reserved() - reserved,
        "first_token_seconds": round(seconds(lambda: next(model.stream(range(20)))), 2),
    }
    return Loaded(folder, path, model, from_gguf(path, device), figures)


def streamed_microseconds(model: Model, prompt: list[int], steps: int = 64) -> float:
    """Of a token, after the first few."""
    tokens = model.stream(prompt, steps + 5)
    list(islice(tokens, 4))
    elapsed = seconds(lambda: list(islice(tokens, steps)))
    list(tokens)
    return round(1e6 * elapsed / steps, 1)


def step_kernels(model: Model, prompt: list[int]) -> list[tuple[str, float]]:
    """The kernels of one step. They overlap, so each is given the time from the end of the one before to its own."""
    tokens = model.stream(prompt, 9)
    list(islice(tokens, 4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        list(tokens)
    ends = sorted((event.time_range.end, event.name) for event in profile.events() if event.device_type.name == "CUDA")
    *_, first, last, _ = (index for index, (_, name) in enumerate(ends) if "dequantize" in name)
    return [(name, end - before) for (before, _), (end, name) in pairwise(ends[first : last + 1])]


def details(models: Loaded, device: torch.device) -> Row:
    prompt = torch.randint(models.ours.vocabulary, [CONTEXTS[-1]]).tolist()
    stages = dict.fromkeys(STAGES.values(), 0.0)
    for name, time_us in step_kernels(models.ours, prompt[:1024]):
        stages[next(stage for part, stage in STAGES.items() if part in name)] += time_us
    roomy = load(models.path, device, context=CONTEXTS[-1] + 128)
    return {
        "stages": {stage: round(time_us, 1) for stage, time_us in stages.items()},
        "contexts": {str(length): streamed_microseconds(roomy, prompt[:length]) for length in CONTEXTS},
    }


def measure(name: str, case: Case, device: torch.device, rounds: int, rest: bool) -> Row:
    models = loaded(case.model, device)
    ours = models.ours if case.sequences == 1 else load(models.path, device, batch=case.sequences)
    prompts = torch.randint(ours.vocabulary, [case.sequences, case.prompt_tokens])

    def microseconds(generate: Callable[..., object], steps: int, rounds: int) -> float:
        generate(prompts, min(steps, 2) + 1)
        first = statistics.median(seconds(partial(generate, prompts, 1)) for _ in range(rounds))
        if not steps:
            return round(1e6 * first, 1)
        whole = statistics.median(seconds(partial(generate, prompts, 1 + steps)) for _ in range(rounds))
        return round(1e6 * (whole - first) / steps, 1)

    def peer(prompts: torch.Tensor, count: int) -> object:
        return models.peer.generate(prompts.to(device), max_new_tokens=count, do_sample=False).tolist()

    row: Row = {"case": name, "shape": f"bf16, prompts of {case.prompt_tokens} tokens"}
    row["us"] = microseconds(ours.generate, case.steps, min(rounds, 3 if case.sequences == 1 else 1))
    row["peers"] = {PEER: microseconds(peer, case.steps and 12, 1)}
    if case.steps and case.sequences == 1:
        sampled = partial(ours.generate, temperature=0.7, top_k=20, top_p=0.95)
        row["variants"] = {"sampling": microseconds(sampled, case.steps, 1)}
        with environment(TILEWRIGHT_KERNELS="portable", TILEWRIGHT_PDL="0")():
            row["variants"]["sm_80"] = streamed_microseconds(load(models.path, device), prompts[0].tolist())
        row["limit_us"] = round(models.figures["file_bytes"] / copy_bytes_per_us(device), 1)
    return row | models.figures | (details(models, device) if case.in_detail else {})


CASES = {
    "27b/decode/1": partial(Case, "27b", 1024, 128, in_detail=True),
    "27b/decode/16": partial(Case, "27b", 1024, 256, sequences=16),
    "27b/prefill/2048": partial(Case, "27b", 2048, 0),
    "27b-q1/decode/1": partial(Case, "27b-q1", 1024, 128),
    "27b-q1/prefill/2048": partial(Case, "27b-q1", 2048, 0),
    "8b/decode/1": partial(Case, "8b", 1024, 128),
}


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case]]]:
    for name, make in CASES.items() if device.type == "cuda" else ():
        yield f"generation/{name}", make
