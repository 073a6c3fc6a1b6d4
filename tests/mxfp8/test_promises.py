"""What every operator promises, for all of this family's."""

import pytest
import torch
from torch import Tensor
from torch._export.serde import schema

import tilewright as tw
from tests.fp8.reference import E5M2, random_values
from tests.helpers import promises


class EveryOperator(torch.nn.Module):
    def forward(self, grad: Tensor, x: Tensor) -> list[Tensor]:
        data, scales = tw.mxfp8_quantize(x, dim=-2, rounding="floor", swizzle=True)
        results = [data, scales, tw.mxfp8_dequantize(data, scales, dim=-2, swizzle=True)]
        results += list(tw.mxfp8_quantize(x)) + list(tw.mxfp8_quantize_both(x))
        results += list(tw.mxfp8_quantize_dbias(grad)) + list(tw.mxfp8_quantize_both_dbias(grad, swizzle=True))
        results += list(tw.mxfp8_quantize_gated(x, "silu")) + list(tw.mxfp8_quantize_both_gated(x, "gelu"))
        results += list(tw.mxfp8_quantize_gated_backward(grad, x, "gelu_tanh"))
        results += list(tw.mxfp8_quantize_both_gated_backward(grad, x, "silu"))
        return results


def arguments(device, rows=300, cols=288):
    return tuple(random_values([rows, width], torch.bfloat16, device) for width in (cols, 2 * cols))


def runner(grad, x):
    return lambda: EveryOperator()(grad, x)


@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, kind, tmp_path):
    if kind == "export" and not hasattr(schema.ScalarType, "FLOAT8E8M0FNU"):
        pytest.skip("this torch cannot save float8_e8m0fnu in an exported program")
    promises.assert_survives_saving(kind, EveryOperator(), arguments(device), tmp_path)


def test_an_exported_program_runs(device):
    args = arguments(device)
    promises.assert_same_bits(torch.export.export(EveryOperator(), args).module()(*args), EveryOperator()(*args))


def test_compiles_once_for_any_shape(device):
    torch.compiler.reset()
    compiled = torch.compile(EveryOperator(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(300, 288), (513, 401)]:
            args = arguments(device, *shape)
            promises.assert_same_bits(compiled(*args), EveryOperator()(*args))


def test_opcheck(device):
    grad, x = torch.randn(2, 130, 72, device=device), torch.randn(2, 130, 144, device=device)
    for name, args in [
        ("mxfp8_quantize", (x,)),
        ("mxfp8_quantize", (x[0, 0],)),
        ("mxfp8_quantize", (x, E5M2, -2)),
        ("mxfp8_quantize", (x, None, -2, "floor", True)),
        ("mxfp8_quantize_both", (x.mT, None, "ceil", True)),
        ("mxfp8_quantize_dbias", (grad,)),
        ("mxfp8_quantize_both_dbias", (grad, E5M2)),
        ("mxfp8_quantize_gated", (x, "silu", None, "ceil", True)),
        ("mxfp8_quantize_both_gated", (x, "gelu")),
        ("mxfp8_quantize_gated_backward", (grad, x, "silu")),
        ("mxfp8_quantize_both_gated_backward", (grad, x, "silu", E5M2)),
    ]:
        torch.library.opcheck(getattr(torch.ops.tilewright, name), args)
    checks = [
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_dynamic",
    ]  # test_schema crashes on FP8
    torch.library.opcheck(torch.ops.tilewright.mxfp8_dequantize, tw.mxfp8_quantize(x), test_utils=checks)


def test_no_result_has_a_gradient(device):
    results = EveryOperator()(*(tensor.requires_grad_() for tensor in arguments(device)))
    assert not any(result.requires_grad for result in results)


def test_the_same_bits_on_every_run_and_inputs_left_alone(device):
    args = arguments(device, 1481, 672)
    before = [tensor.clone() for tensor in args]
    promises.assert_reproducible(runner(*args), device)
    promises.assert_same_bits(args, before)


def test_the_cpu_bits_do_not_depend_on_the_threads():
    promises.assert_independent_of_threads(runner(*arguments("cpu", 1481, 677)))


def test_streams_and_graphs(gpu):
    grad, x = arguments(gpu)
    promises.assert_follows_current_stream(runner(grad, x), x.normal_)
    promises.assert_replays_in_graph(runner(grad, x), x.normal_)
    promises.assert_never_waits(runner(grad, x))


def test_a_kernel_that_starts_early_sees_what_the_one_before_wrote(gpu):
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
    grad, x = arguments(gpu, 1000, 512)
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
