"""torch.func's transforms and forward mode, against ordinary autograd on formulas in float64, a sample at a time."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional

import tilewright as tw
from tests.helpers.operators import Operators
from tests.helpers.promises import assert_never_waits, assert_same_bits
from tests.promises.test_promises import FAMILIES

from .cases import ATTENTION, CASES, EXPERTS, WITH_TANGENTS, Case, assert_near, cu_seqlens, exact, packed

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")  # torch's loop over the samples

SAMPLES = 3
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
with_tangents = pytest.mark.parametrize("case", WITH_TANGENTS.values(), ids=WITH_TANGENTS)


@pytest.fixture
def dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def floats_of(args):
    return tuple(place for place, arg in enumerate(args) if arg.is_floating_point())


def of_floats(function, args, places=None):
    """The function of the floating-point arguments alone, and those."""
    places = places or floats_of(args)

    def partly(*floats):
        given = dict(zip(places, floats, strict=True))
        return tuple(function(*(given.get(place, arg) for place, arg in enumerate(args))))

    return partly, tuple(args[place] for place in places)


def loss_of(function):
    return lambda *args: sum(
        out.to(torch.promote_types(out.dtype, torch.float32)).square().sum() for out in function(*args)
    )


def exact_gradients(case, args):
    formula, floats = of_floats(case.formula, exact(args))
    return functional.vjp(loss_of(formula), floats)[1]


def batches(case, device, dtype):
    """With each argument alone differing between the samples, and then all. They lie along its last dimension."""
    draws = [case.arguments(device, dtype) for _ in range(SAMPLES)]
    places = range(len(draws[0]))
    for varied in [*([place] for place in places), places]:
        samples = [[(draw if place in varied else draws[0])[place] for place in places] for draw in draws]
        stacked = [
            torch.stack([draw[place] for draw in draws], -1) if place in varied else draws[0][place] for place in places
        ]
        yield tuple(-1 if place in varied else None for place in places), stacked, samples


def stack(results):
    return [torch.stack(each) for each in zip(*results, strict=True)]


@every_case
def test_grad(device, dtype, case):
    args = case.arguments(device, dtype)
    assert_near(func.grad(loss_of(case.function), floats_of(args))(*args), exact_gradients(case, args), dtype)


@every_case
def test_vmap_and_gradients_of_each_sample(device, dtype, case):
    for in_dims, args, samples in batches(case, device, dtype):
        expected = stack(case.formula(*exact(sample)) for sample in samples)
        assert_near(torch.vmap(case.function, in_dims)(*args), expected, dtype)
        gradients = torch.vmap(func.grad(loss_of(case.function), floats_of(args)), in_dims)(*args)
        assert_near(gradients, stack(exact_gradients(case, sample) for sample in samples), dtype)


@every_case
def test_a_backward_pass_through_vmap(device, dtype, case):
    *_, (in_dims, args, samples) = batches(case, device, dtype)
    leaves = [args[place].requires_grad_() for place in floats_of(args)]
    gradients = torch.autograd.grad(loss_of(torch.vmap(case.function, in_dims))(*args), leaves)
    expected = stack(exact_gradients(case, sample) for sample in samples)
    assert_near([gradient.movedim(-1, 0) for gradient in gradients], expected, dtype)


@every_case
def test_vmap_twice(case):
    *_, (in_dims, args, samples) = batches(case, "cpu", torch.float32)
    gradient = func.grad(loss_of(case.function), floats_of(args))
    twice = torch.vmap(torch.vmap(gradient, in_dims))(*(torch.stack([arg, arg.flip(-1)]) for arg in args))
    expected = stack(exact_gradients(case, sample) for sample in samples)
    assert_near(twice, [torch.stack([each, each.flip(0)]) for each in expected], torch.float32)


@every_case
@pytest.mark.parametrize("grad_enabled", [True, False])
def test_jacobians(case, grad_enabled):
    args = case.arguments("cpu", torch.float32)
    function, floats = of_floats(lambda *given: [case.function(*given)[0].flatten()[::29]], args)
    formula, doubles = of_floats(lambda *given: [case.formula(*given)[0].flatten()[::29]], exact(args))
    (expected,) = functional.jacobian(formula, doubles)
    for jacobian in [func.jacrev, func.jacfwd] if case in WITH_TANGENTS.values() else [func.jacrev]:
        with torch.set_grad_enabled(grad_enabled):
            assert_near(jacobian(function, tuple(range(len(floats))))(*floats)[0], expected, torch.float32)


@every_case
def test_the_number_of_calls_does_not_grow_with_the_samples(case):
    def calls(samples):
        args = stack(case.arguments("cpu", torch.float32) for _ in range(samples))
        with Operators() as called:
            torch.vmap(func.grad(loss_of(case.function), floats_of(args)))(*args)
        return called.count

    assert calls(2) == calls(5) > 0


@every_case
def test_gradients_of_each_sample_repeat_and_never_wait(gpu, case):
    *_, (in_dims, args, _) = batches(case, gpu, torch.bfloat16)
    gradients = torch.vmap(func.grad(loss_of(case.function), floats_of(args)), in_dims)
    assert_same_bits(gradients(*args), gradients(*args))
    assert_never_waits(lambda: gradients(*args))


@with_tangents
def test_jvp(device, dtype, case):
    args = case.arguments(device, dtype)
    for places in [*((place,) for place in floats_of(args)), floats_of(args)]:
        function, floats = of_floats(case.function, args, places)
        tangents = tuple(map(torch.randn_like, floats))
        expected = functional.jvp(*of_floats(case.formula, exact(args), places), tuple(exact(tangents)))[1]
        assert_near(func.jvp(function, floats, tangents)[1], expected, dtype)


def by_dual_tensors(loss, floats, tangents):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x.clone().requires_grad_(), t) for x, t in zip(floats, tangents, strict=True)]
        return [forward_ad.unpack_dual(each).tangent for each in torch.autograd.grad(loss(*duals), duals)]


def every_place(floats):
    return tuple(range(len(floats)))


def slope(loss, tangents):
    return lambda *floats: func.jvp(loss, floats, tangents)[1]


HESSIAN_PRODUCTS = {
    "jvp of grad": lambda loss, x, t: func.jvp(func.grad(loss, every_place(x)), x, t)[1],
    "vjp of grad": lambda loss, x, t: func.vjp(func.grad(loss, every_place(x)), *x)[1](t),
    "grad of jvp": lambda loss, x, t: func.grad(slope(loss, t), every_place(x))(*x),
    "jacfwd of jvp": lambda loss, x, t: func.jacfwd(slope(loss, t), every_place(x))(*x),
    "dual tensors": by_dual_tensors,
}


def routed(hidden, index, weights):
    rows, _, positions = tw.moe_dispatch(hidden, index, 3)
    return [tw.transpose(tw.moe_combine(rows.sin(), positions, weights))]


ROUTED = Case(
    routed,
    lambda hidden, index, weights: [(hidden.sin() * (weights * (index >= 0)).sum(1, keepdim=True)).T],
    lambda: (torch.randn(6, 8), torch.randint(-1, 3, (6, 2)), torch.randn(6, 2)),
)


@pytest.mark.parametrize("way", HESSIAN_PRODUCTS)
@pytest.mark.parametrize("case", [*WITH_TANGENTS.values(), ROUTED], ids=[*WITH_TANGENTS, "routing"])
def test_second_derivatives(case, way):
    args = case.arguments("cpu", torch.float32)
    (function, floats), (formula, doubles) = of_floats(case.function, args), of_floats(case.formula, exact(args))
    tangents = tuple(map(torch.randn_like, floats))
    if case is ROUTED and "jacfwd" in way:
        with pytest.raises(NotImplementedError, match="moe_dispatch does not run under vmap"):
            HESSIAN_PRODUCTS[way](loss_of(function), floats, tangents)
        return
    expected = functional.vhp(loss_of(formula), doubles, tuple(exact(tangents)))[1]
    assert_near(HESSIAN_PRODUCTS[way](loss_of(function), floats, tangents), expected, torch.float32)


def test_no_grad_inside_a_transform_holds():
    def loss(x):
        with torch.no_grad():
            constant = tw.swiglu(x, x)
        return (x * constant).sum()

    x = torch.randn(5)
    torch.testing.assert_close(func.grad(loss)(x), tw.swiglu(x, x))
    assert not func.grad(lambda x: func.grad(loss)(x).sum())(x).any()


@pytest.mark.parametrize("name", ["segment_matmul", "rms_norm_hadamard", "attention", "moe_experts"])
def test_compiled(name):
    case = CASES[name]
    *_, (in_dims, args, _) = batches(case, "cpu", torch.float32)
    gradients = torch.vmap(func.grad(loss_of(case.function), floats_of(args)), in_dims)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(gradients, fullgraph=True, backend="aot_eager")(*args), gradients(*args))


def test_under_autocast():
    case = CASES["segment_matmul"]
    *_, (in_dims, args, samples) = batches(case, "cpu", torch.float32)
    with torch.autocast("cpu"):
        assert torch.vmap(case.function, in_dims)(*args)[0].dtype == torch.bfloat16
        gradients = torch.vmap(func.grad(loss_of(case.function), floats_of(args)), in_dims)(*args)
    assert_near(gradients, stack(exact_gradients(case, sample) for sample in samples), torch.bfloat16)


def test_attention_without_lse_by_its_operator():
    q = torch.randn(SAMPLES, 1, 5, 2, 8)
    gradient = func.grad(lambda q: torch.ops.tilewright.attention(q, q, q).square().sum())
    torch.testing.assert_close(torch.vmap(gradient)(q), torch.stack([gradient(each) for each in q]))
    expected = torch.stack([tw.attention(each, each, each) for each in q])
    torch.testing.assert_close(torch.vmap(torch.ops.tilewright.attention)(q, q, q), expected)


@pytest.mark.parametrize("packs", [False, True], ids=["padded", "packed"])
def test_dropout_is_the_same_in_both_passes(device, dtype, packs):
    """With v the identity the result is the weights that stay, and v's gradient their transpose times the result's."""
    q, grad = torch.randn(2, SAMPLES, 16, 1, 16, device=device, dtype=dtype)
    v, cu = torch.eye(16, device=device, dtype=dtype)[:, None], torch.tensor([0, 16], device=device, dtype=torch.int32)

    def both_passes(q, grad):
        def attend(v):
            if packs:
                return tw.attention_varlen(q, q, v, cu, cu, 16, 16, softmax_scale=0.01, dropout_p=0.5)
            return tw.attention(q[None], q[None], v[None], softmax_scale=0.01, dropout_p=0.5)[0]

        out, pull_back = func.vjp(attend, v)
        return out[:, 0], pull_back(grad)[0][:, 0]

    weights, of_v = torch.vmap(both_passes, randomness="different")(q, grad)
    assert_near([of_v], [weights.mT.cpu().double() @ grad[:, :, 0].cpu().double()], dtype)
    assert len((weights != 0).unique(dim=0)) == SAMPLES
    with pytest.raises(NotImplementedError, match=r"attention.*needs a mask for each sample"):
        torch.vmap(both_passes, randomness="same")(q, grad)


def test_operators_without_a_gradient_under_vmap(device, dtype):
    def paged(*args):
        return tw.attention_paged(*args, 8)

    def draw_paged():
        pages = torch.randn(4, 16, 1, 8), torch.randn(4, 16, 1, 8), torch.randperm(4).view(2, 2).int()
        return torch.randn(8, 2, 8), *pages, cu_seqlens(2, 8), torch.randint(1, 33, [2]).int()

    for function, draw in [
        (paged, draw_paged),
        (tw.pq2_embedding, lambda: (torch.randint(24, (2, 3)), packed())),
        (tw.pq2_dequantize, lambda: (packed(),)),
    ]:
        for in_dims, args, samples in batches(Case(function, None, draw), device, dtype):
            expected = torch.stack([function(*sample) for sample in samples])
            assert_near([torch.vmap(function, in_dims)(*args)], exact([expected]), dtype)


def test_experts_in_fp8(device):
    case = Case(lambda *args: [tw.moe_experts(*args, recipe="blockwise")], None, EXPERTS.draw)
    *_, (in_dims, args, samples) = batches(case, device, torch.bfloat16)
    gradient = func.grad(loss_of(case.function), floats_of(args))
    expected = exact(stack(gradient(*sample) for sample in samples))
    assert_near(torch.vmap(gradient, in_dims)(*args), expected, torch.bfloat16)


def test_gradients_of_each_sample_for_layers():
    rotated = tw.nn.TernaryLinear.from_dense(torch.nn.Linear(128, 16), block=64)
    for layer, draw in [
        (tw.nn.Experts(3, 16, 8), lambda: (torch.randn(6, 16), torch.randint(3, (6, 2)), torch.rand(6, 2))),
        (tw.nn.HeteroLinear(16, 8, 3), lambda: (torch.randn(6, 16), torch.randint(3, [6]))),
        (rotated, lambda: (torch.randn(6, 128),)),
    ]:
        samples, parameters = [draw() for _ in range(SAMPLES)], dict(layer.named_parameters())
        gradient = func.grad(lambda given, *args, layer=layer: func.functional_call(layer, given, args).square().sum())
        actual = torch.vmap(lambda *args, f=gradient, given=parameters: f(given, *args))(*stack(samples))
        expected = stack(
            torch.autograd.grad(layer(*args).square().sum(), list(parameters.values())) for args in samples
        )
        torch.testing.assert_close(list(actual.values()), expected)


@pytest.mark.parametrize(
    ("name", "place", "bad", "message"),
    [
        ("segment_matmul", 1, [0, 5, 9, 21], "ptr"),
        ("segment_matmul", 1, [0, 9, 5, 20], "ptr"),
        ("gather_sum", 1, 6, "index"),
        ("attention_varlen", 3, [1, 2, 3, 4], "cu_seqlens_q"),
        ("moe_experts", 1, 4, "top_k_index"),
    ],
)
def test_a_bad_entry_does_not_reach_into_the_next_sample(name, place, bad, message):
    args = stack(CASES[name].arguments("cpu", torch.float32) for _ in range(SAMPLES))
    args[place][0] = torch.tensor(bad)
    with pytest.raises(RuntimeError, match=message):
        torch.vmap(CASES[name].function)(*args)


def test_scalars_do_not_pass_for_a_row():
    with pytest.raises(RuntimeError, match="linear: each sample must have one dimension or more"):
        torch.vmap(tw.linear, (0, None))(torch.ones(4), torch.ones(2, 4))


@pytest.mark.parametrize("name", [*ATTENTION, "moe_experts"])
def test_attention_and_experts_refuse_other_derivatives(name):
    function, floats = of_floats(CASES[name].function, CASES[name].arguments("cpu", torch.float32))
    with pytest.raises(NotImplementedError, match=f"^{name} has no forward-mode derivative"):
        func.jvp(function, floats, floats)
    with pytest.raises(RuntimeError, match=f"^{name.removesuffix('_varlen')} has no second derivative"):
        func.grad(lambda *given: func.grad(loss_of(function))(*given).sum())(*floats)


def test_the_rest_raise_by_name():
    served = {*CASES, "attention_paged", "pq2_embedding", "pq2_dequantize"}
    differentiable = {"moe_dispatch", "moe_combine", "transpose"}
    refused = set()
    for name, (first, *rest) in (entry for family in FAMILIES.values() for entry in family.opcheck("cpu")):
        if name not in tw.__all__ or name.removesuffix("_with_lse") in served:
            continue
        is_list = isinstance(first, list)
        x = (first[0] if is_list else first).detach()

        def function(x, name=name, first=first, rest=rest, is_list=is_list):
            getattr(tw, name)([x, *first[1:]] if is_list else x, *rest)
            return x.float().sum()

        transforms = [lambda x: torch.vmap(function)(x[None])]
        if x.is_floating_point() and name not in differentiable:
            transforms += [func.grad(function), lambda x: func.jvp(function, (x,), (x,))]
        for transform in transforms:
            with pytest.raises(RuntimeError, match=f"^{name} (has no|does not run under)"):
                transform(x)
        refused.add(name)
    operators = {name.removesuffix("_with_lse") for name in tw.__all__ if hasattr(torch.ops.tilewright, name)}
    assert refused == operators - served
    with pytest.raises(NotImplementedError, match="Float8Linear does not run under"):
        func.grad(lambda x: tw.nn.Float8Linear(16, 16)(x).sum())(torch.ones(2, 16))
