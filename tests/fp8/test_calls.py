"""Writes to arguments under compilers, gradients, launches and memory."""

import pytest
import torch
from torch import Tensor

import tilewright as tw
from tests.fp8.reference import E4M3, scalar
from tests.helpers import promises
from tests.promises.casts import FP8


def reads_around_writes_to_lists(x: Tensor) -> list[Tensor]:
    amax, scale, inverse, history = x.new_zeros([1]), x.new_ones([1]), x.new_ones([1]), x.new_zeros([2])
    seen = [amax * 2]
    tw.fp8_multi_cast_transpose([x], [scale], amaxes=[amax])
    seen += [amax * 2, scale * 2, inverse * 128]
    tw.fp8_update_scales([amax], [history], [scale], [inverse])
    seen += [amax * 2, scale * 2, inverse * 128]
    return seen


@pytest.mark.parametrize("transform", [torch.jit.script, torch.compile])
def test_compilers_see_writes_to_lists(device, transform):
    function = transform(reads_around_writes_to_lists)
    for _ in range(4):  # TorchScript optimises on later calls
        assert torch.cat(function(torch.full([2, 2], 7.0, device=device))).tolist() == [0, 14, 2, 128, 0, 128, 2]


def reuses_its_lists(x: Tensor) -> list[Tensor]:
    xs, scales, amaxes, inverses = [x], [x.new_ones([1])], [x.new_zeros([1])], [x.new_ones([1])]
    histories = [x.new_zeros([2])]
    outs, outs_t = tw.fp8_multi_cast_transpose(xs, scales)
    for _ in range(2):
        tw.fp8_multi_cast_transpose(xs, scales, amaxes=amaxes, outs=outs, outs_t=outs_t)
        tw.fp8_update_scales(amaxes, histories, scales, inverses)
    return xs + scales + amaxes + inverses + histories + outs + outs_t


def test_a_script_keeps_its_lists(device):
    x, scripted = torch.randn(3, 5, device=device), torch.jit.script(reuses_its_lists)
    for _ in range(4):
        promises.assert_same_bits(scripted(x), reuses_its_lists(x))


def test_the_gradient_of_the_transpose(device):
    stack, grad = torch.randn(2, 3, 4, device=device, requires_grad=True), torch.randn(4, 6, device=device)
    promises.assert_same_bits(torch.autograd.grad(tw.transpose(stack), stack, grad), [grad.T.reshape(2, 3, 4)])


def test_autograd_sees_that_an_output_was_written():
    weight, kept = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    loss = (weight * kept).sum()
    tw.transpose(torch.zeros(4, 4), out=kept)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_same_bits_on_every_run_of_each_kind_of_kernel(place):
    args = FP8.arguments(place, 1481, 677)
    promises.assert_reproducible(lambda: FP8.module()(*args), place)


def test_a_dependent_launch_sees_what_the_one_before_wrote(gpu):
    start = torch.randint(256, [2048, 1024], dtype=torch.uint8, device=gpu)
    front, back, graph = start.clone(), start.new_empty(1024, 2048), torch.cuda.CUDAGraph()
    tw.transpose(front, out=back)
    with torch.cuda.graph(graph):
        for _ in range(100):
            tw.transpose(tw.transpose(front.add_(1), out=back), out=front)
    graph.replay()
    assert torch.equal(front, start + 100)


def test_launches_and_memory(gpu):
    x, scale, amax = torch.randn(1000, 512, device=gpu), scalar(1, gpu), scalar(0, gpu)
    data, pieces = x.to(E4M3), list(x.chunk(200))
    states = [list(torch.ones(300, *shape, device=gpu)) for shape in ([1], [16], [1])]
    partial_sums = 4 * 8 * 512
    for run, launches, workspace in [
        (lambda: tw.fp8_cast(x, scale, amax=amax), 1, 0),
        (lambda: tw.fp8_cast_transpose(x, scale, amax=amax), 1, 0),
        (lambda: tw.transpose(data), 1, 0),
        (lambda: tw.fp8_amax(x, amax), 1, 0),
        (lambda: tw.fp8_dequantize(data, scale), 1, 0),
        (lambda: tw.fp8_quantize_blockwise(x, block=(1, -1)), 1, 0),
        (lambda: tw.fp8_quantize_blockwise_both(x), 1, 0),
        (lambda: tw.fp8_multi_cast_transpose(pieces, [scale] * 200), 1, 0),
        (lambda: tw.fp8_update_scales(*states), 1, 0),
        (lambda: tw.fp8_cast_transpose_dbias(x, scale), 2, partial_sums),
        (lambda: tw.fp8_cast_transpose_dact_dbias(x, x, "silu", scale), 2, partial_sums),
    ]:
        assert promises.count_launches(run) == launches
        torch.cuda.reset_peak_memory_stats()
        results = run()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == workspace
        del results
