"""The same bits under load, and the memory that takes."""

import pytest
import torch

import tilewright as tw
from benchmarks.harness import peak_extra_bytes
from tests.helpers import promises

from .reference import Problem, cumulative
from .test_values import MASKS, each_mask

LENGTHS = cumulative([700, 1, 1500, 0, 333])


def busy_problems(gpu, mask):
    """More items than SMs: whole groups, split groups, packed sequences, wide heads and decoding."""
    return [
        Problem.padded(gpu, 4, 2048, 2048, (32, 16), 128, **mask),
        Problem.padded(gpu, 2, 1500, 1800, (8, 2), 64, **mask),
        Problem.packed(gpu, LENGTHS, heads=(12, 4), dim=128, **mask),
        Problem.padded(gpu, 2, 1100, 1100, (8, 4), 256, softcap=30.0, **mask),
        Problem.padded(gpu, 2, 3, 9000, (8, 2), 128, **mask),
    ]


def assert_repeats(run, expected, repeats, before_each=lambda repeat: None):
    """Compares on the GPU, so that the calls follow each other closely."""
    differences = 0
    for repeat in range(repeats):
        before_each(repeat)
        for actual, first in zip(run(), expected, strict=True):
            differences += (actual.view(torch.int16) != first.view(torch.int16)).any()
    assert differences == 0


@each_mask
def test_gradients_keep_their_bits(gpu, mask):
    other, noise = torch.cuda.Stream(), torch.randn(4096, 2048, device=gpu, dtype=torch.bfloat16)
    torch.cuda.synchronize()

    def disturb(repeat):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            for _ in range(4):
                noise[: 100 + 19 * repeat] @ noise.T

    for problem in busy_problems(gpu, mask):
        expected = problem.run()
        assert_repeats(problem.run, expected, 200)
        assert_repeats(problem.run, expected, 200, disturb)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = problem.run()
        assert_repeats(lambda graph=graph, captured=captured: graph.replay() or captured, expected, 200)


@pytest.mark.parametrize("dim", [128, 256])
def test_without_semaphores_only_the_query_gradient_varies(gpu, dim):
    problem = Problem.padded(gpu, 2, 4096, 4096, (8, 8), dim, deterministic=False)
    runs = [problem.run() for _ in range(10)]
    kernel = tw.explain(tw.attention, problem.q, problem.k, problem.v)["backward"].name
    adds_partial_gradients = dim <= 128 or kernel != "backward_sm90"
    assert any(not torch.equal(run[2], runs[0][2]) for run in runs) == adds_partial_gradients
    for run in runs:
        promises.assert_same_bits([*run[:2], *run[3:]], [*runs[0][:2], *runs[0][3:]])


def test_two_backward_passes_share_the_gpu(gpu):
    """Neither has all its blocks resident."""
    problems = busy_problems(gpu, MASKS["causal"])
    expected, streams = [problem.run() for problem in problems], [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    results = []
    for problem, stream in 10 * list(zip(problems, streams, strict=True)):
        with torch.cuda.stream(stream):
            results.append(problem.run())
    torch.cuda.synchronize()
    for actual, first in zip(results, 10 * expected, strict=True):
        promises.assert_same_bits(actual, first)


@each_mask
def test_the_cpu_gives_the_same_bits_on_any_threads(mask):
    problem = Problem.padded("cpu", 1, 900, 900, (2, 1), 16, torch.float32, **mask)
    promises.assert_independent_of_threads(problem.run)
    promises.assert_reproducible(problem.run, problem.q.device)


@pytest.mark.parametrize(("batch", "length", "heads"), [(2, 4000, (16, 16)), (1, 4000, (8, 1)), (4000, 1, (4, 4))])
def test_extra_memory(gpu, batch, length, heads):
    problem = Problem.padded(gpu, batch, length, length, heads, 128, causal=True)
    sums = 4 * problem.q.numel() + 8 * problem.k.numel() * (heads[0] > heads[1])
    statistics_and_counters = 16 * problem.q[..., 0].numel()
    assert peak_extra_bytes(lambda: problem.forward(problem.q, problem.k, problem.v)) <= 512
    assert peak_extra_bytes(problem.run) <= sums + statistics_and_counters + 2**21  # the allocator rounds up


def test_autocast(device, operator):
    problem = Problem.padded(device, 1, 30, 30)
    q = problem.q.float().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = operator("attention")(q, problem.k, problem.v.float())
    out.backward(problem.grad_out)
    expected = problem.run()
    promises.assert_same_bits([out, q.grad], [expected[0], expected[2].float()])
