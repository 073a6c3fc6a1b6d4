"""Calls from several threads at once, on a GPU each on a stream of its own."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_same_bits
from tests.properties import catalogue
from tests.properties.paths import available_paths
from tests.sanitizer.tour import TOUR
from tests.stress.workloads import every_family, names_of, repeatable, results_of

THREADS = 4


def at_once(work, device):
    """Returns work(thread) of each thread."""
    start = threading.Barrier(THREADS)

    def run(thread):
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
            start.wait()
            return work(thread)

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(run, range(THREADS)))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return results


def assert_threads_agree(cases, device):
    """The threads come first, so that they also race for whatever a first call sets up."""

    def work(thread):
        # Two threads keep in step, and two meet other kernels.
        order = random.Random(thread).sample(cases, len(cases)) if thread >= 2 else cases
        return {id(case): results_of(case, device) for case in order}

    of_threads = at_once(work, device)
    for case in cases:
        expected = results_of(case, device)
        for results in of_threads:
            assert_same_bits(results[id(case)], expected)


@every_family
def test_every_operator(device, family):
    assert_threads_agree([repeatable(name) for name in names_of(family, 12)], device)


@pytest.mark.parametrize("family", ["gemm", "moe", "ternary", "attention"])
def test_kernels_whose_blocks_wait_for_each_other(gpu, family):
    """The tour reaches the work queues, the dQ semaphores and split-K, while other streams hold SMs."""
    stops = [stop for stop in TOUR if stop.operator in catalogue.FAMILIES[family] and stop.path == "cuda"]
    assert_threads_agree([repeatable(stop.name, **stop.fixed | {"deterministic": True}) for stop in stops], gpu)


def test_threads_that_need_the_same_kernel_compiled(gpu, monkeypatch):
    if "cuda-nvrtc" not in available_paths():
        pytest.skip("AMD GPUs run the built-in kernels")
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "always")
    assert_threads_agree([repeatable(f"fp8_cast_transpose:{seed}") for seed in range(3)], gpu)


def test_threads_raise_one_amax(device):
    xs = torch.rand(THREADS, 50, 64, 256, device=device)
    xs[..., -1, -1] = 1 + torch.randperm(THREADS * 50, device=device).view(THREADS, 50)
    scale, amaxes = torch.ones(1, device=device), torch.zeros(50, device=device)
    expected = xs.amax((0, 2, 3)).tolist()
    at_once(lambda thread: [tw.fp8_cast(x, scale, amax=amaxes[i]) for i, x in enumerate(xs[thread])], device)
    assert amaxes.tolist() == expected


def test_each_thread_gets_its_own_error(device):
    def work(thread):
        for _ in range(100):
            with pytest.raises(RuntimeError, match=f"block must be .*, got {thread + 33}$"):
                tw.hadamard(torch.ones(64, device=device), thread + 33)
        return tw.hadamard(torch.full([64], thread + 1.0, device=device), 64)[0].item()

    assert at_once(work, device) == [8, 16, 24, 32]
