"""The history of amaxes."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.float8.reference import E4M3, assert_fp8_accuracy, batch_of, gradients, model_of, rounded, train
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear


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


@pytest.mark.parametrize(("amax", "scale"), [(1.5, 224), (0.3, 224), (2.05, 224), (3.5, 128), (0.21875, 2048)])
def test_a_cast_keeps_the_earlier_scale_only_if_it_suits(device, amax, scale):
    layer, x = unit_layer(device), torch.linspace(-amax / 3, amax, 256, device=device).view(16, 16)
    backward(layer, 2.0, 1.0)
    expected = rounded(x, torch.tensor(float(scale)), E4M3).float()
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


def warmed(device, size=1.0, **options):
    layer = Float8Linear(64, 64, device=device, **options)
    for _ in range(3):
        layer(size * torch.randn(64, 64, device=device)).square().mean().backward()
    return layer


def test_a_short_last_batch(device):
    layer, x = warmed(device), torch.randn(4, 64, device=device)
    assert_fp8_accuracy(layer, x, lambda out: out.square().mean())


@pytest.mark.parametrize("size", [10, 1e-4])
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "frozen"])
def test_other_inputs_without_a_backward_pass(device, how, size):
    layer, x = warmed(device, bias=False).requires_grad_(how != "frozen"), size * torch.randn(64, 64, device=device)
    with {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode, "frozen": torch.enable_grad}[how]():
        exact = x @ layer.weight.T
        assert (layer(x) - exact).norm() < 0.045 * exact.norm()


def test_ordinary_steps_after_an_outlier(device):
    layer, x = warmed(device), torch.randn(64, 64, device=device)
    x[0, 0] = 1e6
    layer(x).square().mean().backward()
    for _ in range(3):
        assert_fp8_accuracy(layer, torch.randn_like(x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("how", ["float16", "mean", "nan", "zeros"])
def test_a_state_dict_with_unusable_scales(device, how, assign):
    first, second = (warmed(device, size).state_dict() for size in (1.0, 30.0))
    change = {
        "float16": lambda key: first[key].half().float(),
        "mean": lambda key: (first[key] + second[key]) / 2,
        "nan": lambda key: first[key] if key in ("weight", "bias") else first[key] * torch.nan,
        "zeros": lambda key: first[key] * (key in ("weight", "bias")),
    }[how]
    layer = Float8Linear(64, 64, device=device)
    layer.load_state_dict({key: change(key) for key in first}, assign=assign)
    for _ in range(2):
        assert_fp8_accuracy(layer, torch.randn(64, 64, device=device), lambda out: out.square().mean())


def test_the_first_steps_never_wait(gpu):
    layer, x = Float8Linear(64, 64, device=gpu), torch.randn(64, 64, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_may_all_run_before_their_backward_passes(device, backend):
    torch.compiler.reset()
    layer, x = unit_layer(device, history_length=3), torch.ones(16, 16, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for out in [compiled(x), compiled(2 * x)]:
        out.sum().backward()
    assert layer.amax_history[0].tolist() == [2, 1, 0]
    assert layer.scale[0].item() == 224
