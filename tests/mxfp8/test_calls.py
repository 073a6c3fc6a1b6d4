"""Launches and memory."""

import torch

import tilewright as tw
from tests.helpers import promises
from tests.promises.casts import MXFP8


def test_a_dependent_launch_sees_what_the_one_before_wrote(gpu):
    def there_and_back(x):
        for _ in range(20):
            x = tw.mxfp8_dequantize(*tw.mxfp8_quantize_both(x)[2:])
        return [x]

    x = torch.randn(2048, 1024, device=gpu, dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    there_and_back(x)
    with torch.cuda.graph(graph):
        (captured,) = there_and_back(x)
    x.normal_()
    graph.replay()
    promises.assert_same_bits([captured.cpu()], there_and_back(x.cpu()))


def test_launches_and_memory(gpu):
    grad, x = MXFP8.arguments(gpu, 1000, 512)
    data, scales = tw.mxfp8_quantize(x)
    partial_sums = 4 * 8 * 512
    for run, launches, workspace in [
        (lambda: tw.mxfp8_quantize(x), 1, 0),
        (lambda: tw.mxfp8_quantize(x.view(10, 100, -1)[:, 1:].mT, dim=-2, swizzle=True), 1, 0),
        (lambda: tw.mxfp8_quantize_both(x, swizzle=True), 1, 0),
        (lambda: tw.mxfp8_dequantize(data, scales), 1, 0),
        (lambda: tw.mxfp8_quantize_gated(x, "silu"), 1, 0),
        (lambda: tw.mxfp8_quantize_both_gated(x, "silu"), 1, 0),
        (lambda: tw.mxfp8_quantize_gated_backward(grad, x, "silu"), 1, 0),
        (lambda: tw.mxfp8_quantize_both_gated_backward(grad, x, "silu", swizzle=True), 1, 0),
        (lambda: tw.mxfp8_quantize_dbias(grad), 2, partial_sums),
        (lambda: tw.mxfp8_quantize_both_dbias(grad), 2, partial_sums),
    ]:
        assert promises.count_launches(run) == launches
        torch.cuda.reset_peak_memory_stats()
        results = run()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == workspace
        del results
