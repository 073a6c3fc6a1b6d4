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
from pathlib import Path
from typing import Any

import torch

from tilewright.generation import Model, load
from tilewright.integrations.gguf import from_gguf

from .harness import Row, copy_bytes_per_us

PEER = "transformers' generate"
MODELS = {"27b": 2, "27b-q1": 1}  # the bits of a weight


@dataclass
class Case:
    bits: int
    prompt_tokens: int
    steps: int  # to time after the first token; with none, the time is that to the first token


@dataclass
class Loaded:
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
def loaded(bits: int, device: torch.device) -> Loaded:
    from .random_model import write_model

    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "model.gguf"), bits)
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
        return Loaded(model, from_gguf(path, device), figures)


def measure(name: str, case: Case, device: torch.device, rounds: int, rest: bool) -> Row:
    models = loaded(case.bits, device)
    prompt = torch.randint(models.ours.vocabulary, [1, case.prompt_tokens])

    def microseconds(generate: Callable[[int], object], steps: int, rounds: int) -> float:
        generate(min(steps, 2) + 1)
        first = statistics.median(seconds(partial(generate, 1)) for _ in range(rounds))
        if not steps:
            return round(1e6 * first, 1)
        whole = statistics.median(seconds(partial(generate, 1 + steps)) for _ in range(rounds))
        return round(1e6 * (whole - first) / steps, 1)

    def peer(count: int) -> object:
        return models.peer.generate(prompt.to(device), max_new_tokens=count, do_sample=False).tolist()

    row: Row = {"case": name, "shape": f"bf16, a prompt of {case.prompt_tokens} tokens"}
    row["us"] = microseconds(partial(models.ours.generate, prompt), case.steps, min(rounds, 3))
    row["peers"] = {PEER: microseconds(peer, case.steps // 8, 1)}
    if case.steps:
        sampled = partial(models.ours.generate, prompt, temperature=0.7, top_k=20, top_p=0.95)
        row["variants"] = {"sampling": microseconds(sampled, case.steps, 1)}
        row["limit_us"] = round(models.figures["file_bytes"] / copy_bytes_per_us(device), 1)
    return row | models.figures


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case]]]:
    for name, bits in MODELS.items() if device.type == "cuda" else ():
        yield f"generation/{name}/decode/1", partial(Case, bits, 1024, 128)
        yield f"generation/{name}/prefill/2048", partial(Case, bits, 2048, 0)
