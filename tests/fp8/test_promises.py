"""What every operator promises, for all of this family's."""

import pytest
import torch
from torch import Tensor

import tilewright as tw
from tests.fp8.reference import E4M3, E5M2, random_values, scalar
from tests.helpers import promises


class EveryOperator(torch.nn.Module):
    def forward(self, x: Tensor, history: Tensor) -> list[Tensor]:
        history, amaxes = history.clone(), [x.new_zeros([1], dtype=torch.float32) for _ in range(3)]
        scale = tw.fp8_scale_from_amax(tw.fp8_amax(x), margin=1)
        data, noop = tw.fp8_cast(x, scale, amax=amaxes[0]), torch.zeros_like(scale)
        results = [data, tw.transpose(data), tw.fp8_dequantize(data, scale), tw.fp8_amax(x, amaxes[1])]
        results += list(tw.fp8_cast_transpose(x, scale, amax=amaxes[1]))
        results += list(tw.fp8_cast_transpose(x, scale, noop=noop, out=data.clone(), out_t=results[1].clone()))
        results += [tw.fp8_cast(x, scale, out=torch.empty_like(data)), tw.transpose(data, noop, results[1].clone())]
        results += list(tw.fp8_cast_transpose_dbias(x, scale))
        results += list(tw.fp8_cast_transpose_dact_dbias(x, x, "gelu", scale))
        outs, outs_t = tw.fp8_multi_cast_transpose([x, x[1:]], [scale, scale], amaxes=amaxes[1:])
        results += outs + outs_t
        results += list(tw.fp8_quantize_blockwise(x)) + list(tw.fp8_quantize_blockwise(x, block=(1, -1)))
        results += list(tw.fp8_quantize_blockwise_both(x, block=(1, -1), power_of_two=True))
        results += list(tw.fp8_quantize_blockwise_both(x, block=(128, 128)))
        delayed = scale.clone()
        tw.fp8_update_scales(amaxes[:1], [history], [delayed])
        return results + amaxes + [history, delayed]


def arguments(device, rows=300, cols=272):
    return random_values([rows, cols], torch.bfloat16, device), torch.rand(4, device=device)


def runner(x, history):
    return lambda: EveryOperator()(x, history)


@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, kind, tmp_path):
    promises.assert_survives_saving(kind, EveryOperator(), arguments(device), tmp_path)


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


def test_compiles_once_for_any_shape(device):
    torch.compiler.reset()
    compiled = torch.compile(EveryOperator(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(300, 272), (513, 400)]:
            args = arguments(device, *shape)
            promises.assert_same_bits(compiled(*args), EveryOperator()(*args))


def test_opcheck(device):
    x, scale, amax = torch.randn(2, 130, 144, device=device), scalar(2, device), scalar(0, device)
    data, data_t = tw.fp8_cast_transpose(x, scale, E5M2)
    calls = {
        "fp8_cast": (x, scale, E5M2, amax),
        "fp8_cast_transpose": (x, scale),
        "fp8_cast_transpose_dbias": (x, scale, None, amax),
        "fp8_cast_transpose_dact_dbias": (x, x, "silu", scale, E5M2),
        "fp8_multi_cast_transpose": ([x, x[0]], [scale, scale]),
        "fp8_quantize_blockwise": (x,),
        "fp8_quantize_blockwise_both": (x, E5M2, [128, 128], True),
        "fp8_amax": (x,),
        "fp8_amax_out": (x, amax),
        "fp8_scale_from_amax": (x.mT,),
        "fp8_update_scales": ([amax], [torch.ones(3, device=device)], [scale.clone()]),
        "transpose": (x.clone().requires_grad_(),),
        "transpose_out": (x, None, x.new_empty(144, 260)),
    }
    for name, args in calls.items():
        torch.library.opcheck(getattr(torch.ops.tilewright, name), args)
    # test_schema crashes on FP8 inputs.
    for name, args in {
        "fp8_cast_out": (x, scale, E5M2, amax, None, data),
        "fp8_cast_transpose_out": (x, scale, E5M2, None, None, data, data_t),
        "fp8_multi_cast_transpose_out": ([x], [scale], E5M2, [amax], None, [data], [data_t]),
        "fp8_dequantize": (data, scale),
    }.items():
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        torch.library.opcheck(getattr(torch.ops.tilewright, name), args, test_utils=checks)


def test_only_the_transpose_has_a_gradient(device):
    x, history = arguments(device)
    assert not any(result.requires_grad for result in EveryOperator()(x.requires_grad_(), history))
    stack, grad = torch.randn(2, 3, 4, device=device, requires_grad=True), torch.randn(4, 6, device=device)
    promises.assert_same_bits(torch.autograd.grad(tw.transpose(stack), stack, grad), [grad.T.reshape(2, 3, 4)])


def test_autograd_sees_that_an_output_was_written():
    weight, kept = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    loss = (weight * kept).sum()
    tw.transpose(torch.zeros(4, 4), out=kept)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_same_bits_on_every_run_and_inputs_left_alone(place):
    args = arguments(place, 1481, 677)
    before = [tensor.clone() for tensor in args]
    promises.assert_reproducible(runner(*args), place)
    promises.assert_same_bits(args, before)


def test_the_cpu_bits_do_not_depend_on_the_threads():
    promises.assert_independent_of_threads(runner(*arguments("cpu", 1481, 677)))


def test_streams_and_graphs(gpu):
    x, history = arguments(gpu)
    promises.assert_follows_current_stream(runner(x, history), x.normal_)
    promises.assert_replays_in_graph(runner(x, history), x.normal_)
    promises.assert_never_waits(runner(x, history))


def test_a_kernel_that_starts_early_sees_what_the_one_before_wrote(gpu):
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
