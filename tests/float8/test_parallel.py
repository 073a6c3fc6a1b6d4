"""DDP and FSDP2. Starting processes is slow, so one pair runs every scenario, and the tests examine what they saved."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.float8.reference import RECIPES, assert_fp8_accuracy, batch_of, every_recipe, gradients, model_of, train
from tests.helpers.processes import RANKS, on_each_rank, whole
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, HeteroLinear, convert_to_float8

WRAPPERS = ["ddp", "fsdp"]


def wrapped(model, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in [*(layer for layer in model.children() if isinstance(layer, Float8Linear)), model]:
        fully_shard(module, mesh=mesh)
    return model


def hetero_gradients(rank, wrap=lambda layer: layer):
    torch.manual_seed(0)
    layer = wrap(HeteroLinear(32, 32, 4))
    return whole(gradients(layer, batch_of(rank), lambda x: layer(x, torch.arange(24) % 2 + rank))[2:])


def pipeline_stage(rank):
    """The first rank's backward pass can start only once the second's has ended."""
    stage = model_of("delayed")
    for step in range(3):
        stage.zero_grad()
        x, grad = batch_of(step), torch.empty(24, 32)
        if rank == 0:
            dist.send((out := stage(x)).detach(), 1)
            dist.recv(grad, 1)
            out.backward(grad)
        else:
            dist.recv(x, 0)
            stage(x.requires_grad_()).square().mean().backward()
            dist.send(x.grad, 0)
    return [parameter.grad for parameter in stage.parameters()]


def gathered_in_float8(recipe, steps):
    """The bytes that a step gathers and the trained weights, with it and without. One layer's shards are uneven."""
    results = []
    for in_float8 in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 67), torch.nn.Tanh(), torch.nn.Linear(67, 32))
        model = wrapped(convert_to_float8(model, recipe, gather_in_float8=in_float8), "fsdp")
        with torch.profiler.profile(record_shapes=True) as profile:
            gradients(model, batch_of(0))
        events = profile.profiler.kineto_results.events()  # in torch 2.11, profile.events() have no dtypes
        gathers = [event for event in events if event.name() == "c10d::_allgather_base_"]
        sent = sum(event.shapes()[1][0] * (4 if event.dtypes()[1] == "float" else 1) for event in gathers)
        results.append((sent, whole(train(model, steps))))
    return results


def run_scenarios(rank):
    saved, steps, shared = {}, range(rank, 8, RANKS), {"process_group": dist.group.WORLD}
    for wrapper in WRAPPERS:
        for recipe in RECIPES:
            saved[wrapper, recipe] = whole(gradients(wrapped(model_of(recipe), wrapper), batch_of(rank))[2:])
        model, resumed = (wrapped(model_of("delayed", **shared), wrapper) for _ in range(2))
        train(model, steps)
        saved[wrapper, "buffers"] = [buffer.clone() for buffer in model.buffers()]
        resumed.load_state_dict(model.state_dict())
        saved[wrapper, "resumed"] = [whole(train(each, steps)) for each in (model, resumed)]
        saved[wrapper, "hetero"] = hetero_gradients(rank, lambda layer, wrapper=wrapper: wrapped(layer, wrapper))

    for name, options in {"default": {}, "with a group": shared}.items():
        by_hand = torch.nn.Sequential(Float8Linear(32, 32, **options), model_of("delayed", **options))
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            gradients(by_hand, batch_of(rank))
        saved["collectives", name] = all_reduce.call_count

    for recipe in ("delayed", "current"):
        saved["gathered", recipe] = gathered_in_float8(recipe, steps)

    saved["pipeline"] = pipeline_stage(rank)
    if rank == 0:  # alone
        gradients(model_of("delayed"), batch_of(0))
    unrelated = Float8Linear(64, 64, bias=False, **shared)
    for _ in range(3):
        assert_fp8_accuracy(unrelated, 1e5**rank * torch.randn(64, 64), lambda out: out.square().mean())

    model = model_of("delayed", **shared)
    (model if rank else model[0])(batch_of(rank)).sum().backward()
    saved["a rank skips layers"] = list(model.buffers())

    alone, _ = dist.new_subgroups(1)
    for name, options in {
        "own group": {"process_group": alone},
        "no reduction": shared | {"reduce_amax": False},
    }.items():
        saved[name] = train(pickle.loads(pickle.dumps(copy.deepcopy(model_of("delayed", **options)))), steps)
    return saved


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_each_rank(run_scenarios, tmp_path_factory.mktemp("ranks"))


def assert_is_mean(actual, of_each_rank):
    torch.testing.assert_close(actual, [sum(parts) / RANKS for parts in zip(*of_each_rank, strict=True)])


@pytest.mark.parametrize("wrapper", WRAPPERS)
class TestWrapped:
    @every_recipe
    def test_gradients_are_the_mean_of_the_ranks(self, ranks, wrapper, recipe):
        assert_is_mean(ranks[0][wrapper, recipe], [gradients(model_of(recipe), batch_of(r))[2:] for r in range(RANKS)])

    def test_scales_are_equal_and_from_both_ranks(self, ranks, wrapper):
        assert_same_bits(*(saved[wrapper, "buffers"] for saved in ranks))
        amaxes = [max(batch_of(step + rank).abs().max().item() for rank in range(RANKS)) for step in (6, 4, 2, 0)]
        assert ranks[0][wrapper, "buffers"][0][0].tolist() == amaxes

    def test_resuming(self, ranks, wrapper):
        assert_same_bits(*ranks[1][wrapper, "resumed"])

    def test_hetero_linear(self, ranks, wrapper):
        assert_is_mean(ranks[0][wrapper, "hetero"], map(hetero_gradients, range(RANKS)))


def test_no_collective_unless_there_is_a_group(ranks):
    """And then one, for all layers."""
    assert [(saved["collectives", "default"], saved["collectives", "with a group"]) for saved in ranks] == [(0, 1)] * 2


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_weights_gathered_in_float8_are_rounded_once(ranks, recipe):
    (sent, state), (plain_sent, plain_state) = ranks[0]["gathered", recipe]
    assert 0 < sent < 0.3 * plain_sent  # of float32
    for actual, expected in zip(state, plain_state, strict=True):  # delayed scaling would have guessed other scales
        assert (actual - expected).norm() <= (1e-4 if recipe == "current" else 0.06) * expected.norm()


def test_two_pipeline_stages(ranks):
    stages = torch.nn.Sequential(model_of("delayed"), model_of("delayed"))
    for step in range(3):
        stages.zero_grad()
        stages(batch_of(step)).square().mean().backward()
    torch.testing.assert_close([*ranks[0]["pipeline"], *ranks[1]["pipeline"]], [p.grad for p in stages.parameters()])


def test_ranks_agree_when_one_skips_layers(ranks):
    assert_same_bits(*(saved["a rank skips layers"] for saved in ranks))
    assert ranks[0]["a rank skips layers"][-3][:, 0].all()


@pytest.mark.parametrize("scenario", ["own group", "no reduction"])
def test_a_rank_can_keep_to_itself(ranks, scenario):
    torch.testing.assert_close(ranks[1][scenario], train(model_of("delayed"), range(1, 8, RANKS)))
