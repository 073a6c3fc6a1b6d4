"""DTensor arguments on four gloo ranks, against the formulas on whole tensors."""

import itertools
import random
import traceback

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import tilewright as tw
from tests.helpers.processes import on_each_rank

from .cases import ATTENTION, WITH_TANGENTS, assert_near, exact

CASES = {
    name: case for name, case in (WITH_TANGENTS | ATTENTION).items() if name not in ("grouped_matmul", "gather_sum")
}
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


def spread(tensor, mesh, placements):
    """Every rank has drawn the same."""
    whole = distribute_tensor(tensor, mesh, [R] * mesh.ndim, src_data_rank=None)
    whole = whole.redistribute(mesh, [R if each.is_partial() else each for each in placements])
    parts = [count for count, each in zip(mesh.shape, placements, strict=True) if each.is_partial()]
    local = whole.to_local() / torch.tensor(parts).prod() if parts else whole.to_local()
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def check(case, mesh, placements_of, function=None):
    """Returns the results' placements, and the number of collectives in the forward pass."""
    args = case.arguments("cpu", torch.float32)
    sharded = [
        arg if (own := placements_of(place, arg)) is None else spread(arg, mesh, own) for place, arg in enumerate(args)
    ]
    doubles = exact(args)
    leaves = [[arg.requires_grad_() for arg in given if arg.is_floating_point()] for given in (sharded, doubles)]
    with CommDebugMode() as collectives:
        results = (function or case.function)(*sharded)
    expected = case.formula(*doubles)
    whole = [result.full_tensor() for result in results]
    assert_near(whole, expected[: len(whole)], torch.float32)
    actual, wanted = (
        torch.autograd.grad(sum(out.square().sum() for out in outs[: len(whole)]), given)
        for outs, given in zip((whole, expected), leaves, strict=True)
    )
    assert_near([gradient.full_tensor() for gradient in actual], wanted, torch.float32)
    return results[0].placements, collectives.get_total_counts()


def any_placements(name):
    def run(line, square):
        draw = random.Random(0)
        for mesh, _ in itertools.product((line, square), range(6)):

            def placements_of(_, arg, mesh=mesh):
                if not arg.is_floating_point() and draw.random() < 0.5:
                    return None
                choices = [R, *map(Shard, range(arg.dim())), *[Partial()] * arg.is_floating_point()]
                return [draw.choice(choices) for _ in range(mesh.ndim)]

            check(CASES[name], mesh, placements_of)

    return run


def attend(q, k, v, key_end):
    return [tw.attention(q, k, v, causal=True, key_end=key_end)]


def usual_placements_need_no_collective(_, square):
    for name, given, result, function in [
        ("linear", [(S0, R), (R, S0), (R, S0)], (S0, S2), None),
        ("linear", [(S1, S2), (R, S1), (R, R)], (S1, Partial()), None),
        ("pq2_linear", [(S0, R), (R, S0), (R, S0)], (S0, S1), None),
        ("segment_matmul", [(S0, R), None, (R, S2), (R, S1)], (S0, S1), None),
        ("segment_matmul", [(R, S1), None, (S0, S1), (S0, R)], (Partial(), Partial()), None),
        ("segment_matmul", [(S0, S0), None, (R, R), (R, R)], (S0, S0), None),
        ("rms_norm", [(S0, S0), (R, R)], (S0, S0), None),
        ("swiglu", [(S0, S1), (S0, S1)], (S0, S1), None),
        ("attention", [(S0, S2), (S0, S2), (S0, S2), None], (S0, S2), attend),
    ]:
        outcome = check(CASES[name], square, lambda place, _, given=given: given[place], function)
        assert outcome == (result, 0), (name, outcome)


def heads_are_split_only_with_their_groups(line, square):
    for key_heads, mesh, result in [(1, line, (S2,)), (2, line, (R,)), (4, line, (S2,)), (2, square, (S2, R))]:
        q, k = torch.randn(1, 5, 8, 8), torch.randn(1, 5, key_heads, 8, requires_grad=True)
        sharded = spread(k.detach(), mesh, [R] * mesh.ndim).requires_grad_()
        out, expected = tw.attention(spread(q, mesh, [S2] * mesh.ndim), sharded, sharded), tw.attention(q, k, k)
        assert out.placements == result
        torch.testing.assert_close(out.full_tensor(), expected)
        of_k = torch.autograd.grad(out.full_tensor().square().sum(), sharded)[0].full_tensor()
        torch.testing.assert_close(of_k, *torch.autograd.grad(expected.square().sum(), k))


def copies_drop_alike_and_shards_do_not(_, square):
    q, v = torch.zeros(2, 16, 1, 16), torch.eye(16)[None, :, None].repeat(2, 1, 1, 1)
    for seed in (0, torch.distributed.get_rank()):
        torch.manual_seed(seed)
        out = tw.attention(*(spread(x, square, [S0, R]) for x in (q, q, v)), dropout_p=0.5)
        by_rank = DTensor.from_local(out.to_local(), square, [S0, S0]).full_tensor()
        assert torch.equal(by_rank[0], by_rank[1]) and not torch.equal(by_rank[0], by_rank[2])
    torch.manual_seed(0)


def every_way_to_call(line, _):
    x, weight = torch.randn(8, 16), torch.randn(12, 16)
    compiled = torch.compile(lambda *args: tw.linear(*args), fullgraph=True, backend="aot_eager")
    for function, mode in [
        (torch.ops.tilewright.linear, torch.enable_grad()),
        (compiled, torch.enable_grad()),
        (compiled, torch.no_grad()),
        (tw.linear, torch.inference_mode()),
        (tw.linear, torch.autocast("cpu")),
    ]:
        with mode:
            sharded = spread(x, line, [R]), spread(weight, line, [S0]).requires_grad_()
            out = function(*sharded)
            torch.testing.assert_close(out.full_tensor(), tw.linear(x, weight))
        if out.requires_grad and out.dtype == torch.float32:
            out.sum().backward()
            torch.testing.assert_close(sharded[1].grad.full_tensor(), x.sum(0).expand(12, 16))


def errors_reach_every_rank(line, square):
    x = spread(torch.ones(8, 16), line, [S0])
    with pytest.raises(TypeError, match="linear: weight must be a DTensor"):
        tw.linear(x, torch.ones(4, 16))
    with pytest.raises(RuntimeError, match=r"weight must have size 16 in dimension 1, got shape \[4, 15\]"):
        tw.linear(x, spread(torch.ones(4, 15), line, [S1]))
    with pytest.raises(ValueError, match="weight must be on the other arguments' DeviceMesh"):
        tw.linear(x, spread(torch.ones(4, 16), square, [R, R]))
    with pytest.raises(RuntimeError, match="ptr"):
        tw.segment_matmul(x, torch.tensor([0, 7, 6]), spread(torch.ones(2, 16, 4), line, [R]))
    with pytest.raises(NotImplementedError, match="mxfp8_quantize"):
        tw.mxfp8_quantize(x)


SCENARIOS = {f"any placements of {name}": any_placements(name) for name in CASES} | {
    scenario.__name__: scenario
    for scenario in (
        usual_placements_need_no_collective,
        heads_are_split_only_with_their_groups,
        copies_drop_alike_and_shards_do_not,
        every_way_to_call,
        errors_reach_every_rank,
    )
}


def run_all(rank):
    meshes, failures = (init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))), {}
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            scenario(*meshes)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return on_each_rank(run_all, tmp_path_factory.mktemp("ranks"), ranks=4)


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_every_rank(failures, name):
    for of_rank in failures:
        assert not of_rank[name], of_rank[name]
