"""What every operator promises."""

import pytest
import torch
from torch import Tensor

import tilewright as tw
from benchmarks.harness import peak_extra_bytes
from tests.helpers import promises

from .reference import Problem, cumulative, int32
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
    assert any(not torch.equal(run[2], runs[0][2]) for run in runs)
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


@pytest.mark.parametrize("packed", [False, True])
def test_streams_and_graphs(gpu, packed):
    problem = Problem.packed(gpu, LENGTHS) if packed else Problem.padded(gpu, 3, 900, 900, key_end=[900, 500, 80])
    bounds = problem.cu_seqlens[0][1:2] if packed else problem.options["key_end"]

    def change_inputs():
        problem.q.normal_()
        bounds.sub_(7)

    promises.assert_never_waits(problem.run)
    promises.assert_follows_current_stream(problem.run, change_inputs)
    promises.assert_replays_in_graph(problem.run, change_inputs)


@pytest.mark.parametrize(("batch", "length", "heads"), [(2, 4000, (16, 16)), (1, 4000, (8, 1)), (4000, 1, (4, 4))])
def test_extra_memory(gpu, batch, length, heads):
    problem = Problem.padded(gpu, batch, length, length, heads, 128, causal=True)
    sums = 4 * problem.q.numel() + 8 * problem.k.numel() * (heads[0] > heads[1])
    statistics_and_counters = 16 * problem.q[..., 0].numel()
    assert peak_extra_bytes(lambda: problem.forward(problem.q, problem.k, problem.v)) <= 512
    assert peak_extra_bytes(problem.run) <= sums + statistics_and_counters + 2**21  # the allocator rounds up


@pytest.mark.parametrize("name", ["attention", "attention_with_lse", "attention_varlen", "attention_varlen_with_lse"])
def test_opcheck(device, name):
    problem = (
        Problem.packed(device, [0, 9, 20]) if "varlen" in name else Problem.padded(device, 2, 9, 20, key_end=[20, 12])
    )
    leaves = [tensor.requires_grad_() for tensor in (problem.q, problem.k, problem.v)]
    arguments = (*leaves, *(problem.cu_seqlens or ()))
    torch.library.opcheck(getattr(torch.ops.tilewright, name), arguments, problem.options | {"causal": True})


class Both(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, cu_seqlens: Tensor) -> list[Tensor]:
        padded = tw.attention(q, k, k, causal=True, window_size=(6, -1))
        longest = q.shape[1]
        packed, lse = tw.attention_varlen_with_lse(
            q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1), cu_seqlens, cu_seqlens, longest, longest
        )
        return [padded, packed, lse]


def arguments_of_both(device, length):
    problem = Problem.padded(device, 3, length, length)
    return problem.q, problem.k, int32([0, length, 2 * length, 3 * length - 1], device)


def test_compiles_once_for_all_lengths(device):
    torch._dynamo.reset()
    compiled = torch.compile(Both(), fullgraph=True, dynamic=True, backend="aot_eager")

    def results(module, q, k, cu_seqlens):
        outs = module(q.requires_grad_(), k.requires_grad_(), cu_seqlens)
        return [*outs, *torch.autograd.grad(outs[0].sum() + outs[1].sum(), [q, k])]

    for index, length in enumerate([10, 23, 150]):
        arguments = arguments_of_both(device, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = results(compiled, *arguments)
        torch.testing.assert_close(actual, results(Both(), *arguments), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("kind", ["script", "export"])
def test_survives_saving(device, kind, tmp_path):
    promises.assert_survives_saving(kind, Both(), arguments_of_both(device, 12), tmp_path)


def test_autocast(device, operator):
    problem = Problem.padded(device, 1, 30, 30)
    q = problem.q.float().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = operator("attention")(q, problem.k, problem.v.float())
    out.backward(problem.grad_out)
    expected = problem.run()
    promises.assert_same_bits([out, q.grad], [expected[0], expected[2].float()])
