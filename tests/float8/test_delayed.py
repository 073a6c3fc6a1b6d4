"""The history of amaxes, and the casts that micro-batches share."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.float8.reference import E4M3, batch_of, every_recipe, gradients, model_of, rounded, train
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, float8_microbatch


def backward(layer, x_amax, grad_amax):
    x = torch.full((16, 16), x_amax, device=layer.weight.device)
    layer(x).backward(torch.full_like(x, grad_amax))


def unit_layer(device, **options):
    layer = Float8Linear(16, 16, False, device, **options)
    torch.nn.init.eye_(layer.weight)
    return layer


def test_the_history_and_its_scales(device):
    layer = unit_layer(device, history_length=2, margin=1)
    for x_amax, grad_amax in [(64.0, 8.0), (4.0, 1.0), (2.0, 2.0)]:
        backward(layer, x_amax, grad_amax)
    assert layer.amax_history.tolist() == [[2, 4], [1, 1], [2, 1]]
    assert layer.scale.tolist() == [448 / 4 / 2, 448 / 2, 57344 / 2 / 2]
    assert torch.equal(layer.scale_inv, 1 / layer.scale)


def test_a_cast_uses_the_earlier_scale(device):
    layer, x = unit_layer(device), 3 * torch.randn(16, 16, device=device)
    backward(layer, 2.0, 1.0)
    expected = rounded(x, torch.tensor(224.0), E4M3).float()
    torch.testing.assert_close(layer(x), expected, atol=0, rtol=2**-8)  # a GPU may dequantise to bfloat16


def test_only_a_backward_pass_counts_and_only_once(device):
    layer, x = unit_layer(device, history_length=3), torch.ones(16, 16, device=device)
    layer(9 * x)
    with torch.no_grad():
        layer(9 * x)
    (layer(x) + layer(3 * x) + layer(2 * x)).sum().backward()
    assert layer.amax_history[0].tolist() == [3, 0, 0]


def test_a_failed_backward_pass_leaves_no_trace(device):
    layer, x = unit_layer(device, history_length=2), torch.full((16, 16), 9.0, device=device, requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(x).sum().backward()
    backward(layer, 2.0, 1.0)
    assert layer.amax_history[0].tolist() == [2, 0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("before", [0, 2])
def test_a_bad_batch_does_not_poison_the_scales(device, value, before):
    model, bad = model_of("delayed", device), batch_of(7, device)
    train(model, range(before), device)
    bad[0, 0] = value
    assert gradients(model, bad)[0].isnan().any()
    state = train(model, range(3), device)
    assert all(tensor.isfinite().all() for tensor in state)
    assert model[0].scale[0].item() == pytest.approx(448 / model[0].amax_history[0].max().item())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(device, reentrant):
    def twice(model, call, x):
        """The same layers, in two segments."""
        return call(model, call(model, x))

    plain, model = model_of("delayed", device), model_of("delayed", device)
    expected = train(plain, range(3), device, partial(twice, plain, lambda module, x: module(x)))
    assert_same_bits(
        train(model, range(3), device, partial(twice, model, partial(checkpoint, use_reentrant=reentrant))), expected
    )
    assert model[0].amax_history.count_nonzero(1).tolist() == [3, 3, 3]


@every_recipe
@pytest.mark.parametrize("as_tensor", [False, True])
def test_micro_batches_share_the_weights_casts(device, recipe, as_tensor):
    model, twin = model_of(recipe, device, history_length=1), model_of(recipe, device, history_length=1)
    for step in range(6):
        first = step % 3 == 0
        if first:
            for parameter in [*model.parameters(), *twin.parameters()]:
                parameter.detach().neg_()  # which keeps its amax
        with float8_microbatch(model, torch.tensor(first, device=device) if as_tensor else first):
            actual = gradients(model, batch_of(step, device))
        assert_same_bits(actual, gradients(twin, batch_of(step, device)))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_later_micro_batch_does_not_read_the_weight(device, as_tensor):
    layer, x = unit_layer(device), torch.ones(16, 16, device=device, requires_grad=True)
    flag = partial(torch.tensor, device=device) if as_tensor else bool
    backward(layer, 1.0, 1.0)
    first = layer(x, flag(True))
    layer.weight.data.fill_(torch.inf)
    later = layer(x, flag(False))
    assert_same_bits([later], [first])
    (first + later).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    assert layer(x, flag(True)).isnan().all()


def test_one_cuda_graph_serves_every_micro_batch(gpu):
    model, twin = model_of("delayed", gpu), model_of("delayed", gpu)
    x, first = batch_of(0, gpu), torch.ones((), device=gpu)

    def step(model):
        with float8_microbatch(model, first):
            return gradients(model, x)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for warmed in 3 * [model, twin]:
            step(warmed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step(model)
    for index in range(4):
        x.copy_(batch_of(index))
        first.fill_(index % 2)
        for parameter in [*model.parameters(), *twin.parameters()]:
            parameter.detach().mul_(0.9)
        graph.replay()
        assert_same_bits([*captured, *model.buffers()], [*step(twin), *twin.buffers()])
