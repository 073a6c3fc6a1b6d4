"""One call of a layer."""

import copy
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.float8.reference import batch_of, every_recipe, gradients, model_of, plain_model, products
from tests.helpers import promises
from tests.helpers.accuracy import largest
from tilewright._explain import overridden
from tilewright.nn import Float8Linear


def assert_close(actual, expected):
    """Within a few roundings to bfloat16, which is a tenth of what a wrong cast would add."""
    for index, (ours, exact) in enumerate(zip(actual, expected, strict=True)):
        assert largest(ours.double().view(exact.shape) - exact) <= 2**-7 * largest(exact), f"tensor {index}"


@every_recipe
@pytest.mark.parametrize(
    ("dtype", "bias"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, True)], ids=str
)
@pytest.mark.parametrize(
    ("tokens", "width", "out_width"),
    [((2, 128), 256, 384), ((301,), 400, 144), ((3, 7), 50, 3), ((), 16, 16), ((0, 4), 32, 32)],
    ids=str,
)
def test_the_three_products(device, recipe, dtype, bias, tokens, width, out_width):
    layer = Float8Linear(width, out_width, bias, device, dtype, recipe=recipe)
    x, grad = (torch.randn(*tokens, size, device=device, dtype=dtype) for size in (width, out_width))
    expected = products(recipe, x.view(-1, width), layer.weight.detach(), layer.bias, grad.view(-1, out_width))
    for _ in range(2):  # the second has a history
        with promises.poisoned_allocations():
            out = layer(x.requires_grad_())
            actual = [out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)]
        assert out.shape == grad.shape and out.is_contiguous() and {tensor.dtype for tensor in actual} == {dtype}
        assert_close(actual, expected)
    with torch.no_grad():
        promises.assert_same_bits([layer(x)], [out])


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "width", "out_width"), [(5003, 2176, 1184), (2100, 48, 9008), (70, 4128, 4096)])
def test_large_products(gpu, recipe, dtype, tokens, width, out_width):
    layer = Float8Linear(width, out_width, True, gpu, dtype, recipe=recipe)
    x, grad = (torch.randn(tokens, size, device=gpu, dtype=dtype) for size in (width, out_width))
    expected = products(recipe, x, layer.weight.detach(), layer.bias, grad)
    with promises.poisoned_allocations():
        out = layer(x := x.requires_grad_().clone())
        assert_close([out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)], expected)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "blockwise"])
def test_a_long_gradient_of_one_sign_does_not_shrink(hopper, recipe):
    """In the tensor cores' accumulator alone, it would by a large share."""
    layer, (x, grad) = Float8Linear(128, 128, False, hopper, recipe=recipe), torch.rand(2, 2**15, 128, device=hopper)
    exact = products(recipe, x, layer.weight.detach(), None, grad)[2]
    torch.testing.assert_close(torch.autograd.grad(layer(x), layer.weight, grad)[0].double(), exact, rtol=2**-8, atol=0)


@pytest.mark.parametrize("recipe", ["current", "rowwise"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_gemms_of_chips_without_ours(hopper, recipe, dtype):
    layer = Float8Linear(256, 144, True, hopper, dtype, recipe=recipe)
    x, grad = (torch.randn(3, 67, size, device=hopper, dtype=dtype) for size in (256, 144))
    expected = products(recipe, x.flatten(0, 1), layer.weight.detach(), layer.bias, grad.flatten(0, 1))
    with (
        overridden(shared_mainloop=1),
        torch.autograd.set_multithreading_enabled(False),
        torch.profiler.profile() as profile,
    ):
        out = layer(x.requires_grad_())
        assert_close([out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)], expected)
    assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) == 3


@every_recipe
@pytest.mark.parametrize("position", range(3))
def test_any_layout(device, recipe, position):
    layer = Float8Linear(64, 32, False, device, torch.bfloat16, recipe=recipe)
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(45, 64), (32, 64), (45, 32)]]
    expected = products(recipe, *tensors[:2], None, tensors[2])
    for view in promises.layouts(tensors[position]).values():
        tensors[position] = view
        x, layer.weight = tensors[0].detach().requires_grad_(), torch.nn.Parameter(tensors[1])
        with promises.poisoned_allocations():
            out = layer(x)
            assert_close([out, *torch.autograd.grad(out, [x, layer.weight], tensors[2])], expected)


@every_recipe
def test_tiny_first_gradients_survive(device, recipe):
    layer, x = Float8Linear(32, 32, False, device, recipe=recipe), batch_of(0, device).requires_grad_()
    grad = 1e-12 * batch_of(1, device)
    actual = torch.autograd.grad(layer(x), [x, layer.weight], grad)
    assert_close(actual, products(recipe, x.detach(), layer.weight.detach(), None, grad)[1:])


@every_recipe
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(device, recipe, wanted):
    layer, x = Float8Linear(32, 32, device=device, recipe=recipe).requires_grad_(False), batch_of(0, device)
    expected = products(recipe, x, layer.weight, layer.bias, torch.ones_like(x))[1 + wanted]
    leaf = [x, layer.weight, layer.bias][wanted].requires_grad_()
    assert_close(torch.autograd.grad(layer(x).sum(), leaf), [expected])


@every_recipe
def test_autocast(device, recipe):
    model, plain, x = model_of(recipe, device), plain_model(device), batch_of(0, device)
    actual, expected = (gradients(m, x, torch.autocast(device.type, torch.bfloat16)(m.forward)) for m in (model, plain))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and 0 < (ours - theirs).norm() < 0.25 * theirs.norm()


@every_recipe
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_nan_and_infinity_reach_what_depends_on_them_and_no_more(device, recipe, value, dtype):
    layer, good = Float8Linear(32, 32, device=device, dtype=dtype, recipe=recipe), batch_of(0, device).to(dtype)
    bad = good.clone()
    bad[3, 5] = value
    good.requires_grad_()

    def assert_only_row_is_lost(actual, expected, row):
        others = torch.arange(len(actual)) != row
        assert not actual[row].isfinite().any()
        assert (actual[others] - expected[others]).float().norm() < 0.1 * expected.float().norm()

    for _ in range(2):
        assert_only_row_is_lost(layer(bad), layer(good), 3)
        actual, expected = (torch.autograd.grad(layer(good), [good, layer.weight], grad) for grad in (bad, good))
        for *pair, row in zip(actual, expected, [3, 5], strict=True):
            assert_only_row_is_lost(*pair, row)
        assert all(tensor.isfinite().all() for tensor in gradients(layer, good))


def gradient_penalty(layer, x):
    (grad,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
    assert grad.shape == x.shape
    (grad.square().sum() + layer.weight.sum()).backward()


def in_forward_mode(layer, x):
    with torch.no_grad(), forward_ad.dual_level():
        layer(forward_ad.make_dual(x, x))


DERIVATIVES = {
    "hessian": lambda layer, x: torch.autograd.functional.hessian(lambda x: layer(x).square().sum(), x),
    "hvp": lambda layer, x: torch.autograd.functional.hvp(lambda x: layer(x).square().sum(), x, x),
    "jvp by two backward passes": lambda layer, x: torch.autograd.functional.jvp(layer, x, x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x,)),
    "jvp of a frozen layer": lambda layer, x: torch.func.jvp(layer.requires_grad_(False), (x,), (x,)),
    "dual tensors": in_forward_mode,
    "gradient penalty": gradient_penalty,
}


@every_recipe
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives_raise(device, recipe, derivative):
    with pytest.raises(RuntimeError, match=r"Float8Linear has no (second|forward-mode) derivative"):
        DERIVATIVES[derivative](Float8Linear(32, 8, device=device, recipe=recipe), batch_of(0, device)[:2])


@every_recipe
@pytest.mark.parametrize(
    "ops", [[torch.ops.aten.mm.default], [torch.ops.tilewright._float8_linear.default]], ids=["recomputed", "kept"]
)
def test_selective_checkpointing(device, recipe, ops):
    layer, x = Float8Linear(32, 32, device=device, recipe=recipe), batch_of(0, device)
    twin, contexts = copy.deepcopy(layer), partial(create_selective_checkpoint_contexts, ops)
    forward = partial(checkpoint, lambda x: layer(x).tanh(), use_reentrant=False, context_fn=contexts)
    promises.assert_same_bits(gradients(layer, x, forward), gradients(twin, x, lambda x: twin(x).tanh()))


@every_recipe
@pytest.mark.parametrize("strict", [False, True])
def test_exports_for_any_count_of_tokens(device, recipe, strict):
    layer, sizes = Float8Linear(40, 24, device=device, recipe=recipe), {0: Dim("batch"), 1: Dim("length")}
    layer(torch.randn(5, 40, device=device)).sum().backward()
    example = torch.randn(2, 16, 40, device=device)
    program = torch.export.export(layer, (example,), dynamic_shapes=[sizes], strict=strict).module()
    for batch, length in [(1, 1), (3, 7), (2, 64), (1, 130)]:
        x = torch.randn(batch, length, 40, device=device)
        assert program(x).is_contiguous()
        assert_close([program(x)], [layer(x).double()])


@every_recipe
def test_compiles(device, recipe):
    torch.compiler.reset()
    model, twin = model_of(recipe, device), model_of(recipe, device)
    backend = "inductor" if recipe == "delayed" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for step in range(2):
        x = batch_of(step, device)
        for ours, eager in zip(gradients(model, x, compiled), gradients(twin, x), strict=True):
            # inductor rounds otherwise, which can move a value to the next FP8 code
            assert (ours - eager).norm() <= (0.02 if backend == "inductor" else 1e-6) * eager.norm()
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), rtol=0.05, atol=0)
    x[0, 0] = torch.inf
    assert gradients(model, x, compiled)[0][0].isnan().all()


@every_recipe
def test_compiles_once_for_any_count_of_tokens(device, recipe):
    torch.compiler.reset()
    model, twin = model_of(recipe, device), model_of(recipe, device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (200, 256, 301):
            x = torch.randn(tokens, 32, device=device)
            torch.testing.assert_close(gradients(model, x, compiled), gradients(twin, x))


@every_recipe
def test_never_waits_and_repeats(gpu, recipe):
    model, x = model_of(recipe, gpu), batch_of(0, gpu)
    for _ in range(6):  # until the scales settle
        gradients(model, x)
    promises.assert_never_waits(lambda: gradients(model, x))
    promises.assert_reproducible(lambda: gradients(model, x), gpu)


def test_bad_calls():
    layer = Float8Linear(32, 8)
    with pytest.raises(ValueError, match=r"input must have shape \[..., 32\], got \[4, 31\]"):
        layer(torch.ones(4, 31))
    with pytest.raises(ValueError, match=r"input must have the weight's dtype, torch.float32, got torch.bfloat16"):
        layer(torch.ones(4, 32).bfloat16())
    with pytest.raises(ValueError, match="input must be on the weight's device, cpu, got meta"):
        layer(torch.ones(4, 32, device="meta"))
    with pytest.raises(TypeError, match="is_first_microbatch must be None, a bool or a tensor of one element, got 0"):
        layer(torch.ones(4, 32), 0)
