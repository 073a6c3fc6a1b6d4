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

from tests.float8.reference import RECIPES, batch_of, every_recipe, gradients, model_of, train
from tests.helpers.processes import RANKS, on_each_rank
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, HeteroLinear

WRAPPERS = ["ddp", "fsdp"]


def wrapped(model, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in [*(layer for layer in model.children() if isinstance(layer, Float8Linear)), model]:
        fully_shard(module, mesh=mesh)
    return model


def whole(tensors):
    return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]


def hetero_gradients(rank, wrap=lambda layer: layer):
    torch.manual_seed(0)
    layer = wrap(HeteroLinear(32, 32, 4))
    return whole(gradients(layer, batch_of(rank), lambda x: layer(x, torch.arange(24) % 2 + rank))[2:])


def run_scenarios(rank):
    saved, steps = {}, range(rank, 8, RANKS)
    for wrapper in WRAPPERS:
        for recipe in RECIPES:
            saved[wrapper, recipe] = whole(gradients(wrapped(model_of(recipe), wrapper), batch_of(rank))[2:])
        model, resumed = (wrapped(model_of("delayed"), wrapper) for _ in range(2))
        train(model, steps)
        saved[wrapper, "buffers"] = [buffer.clone() for buffer in model.buffers()]
        resumed.load_state_dict(model.state_dict())
        saved[wrapper, "resumed"] = [whole(train(each, steps)) for each in (model, resumed)]
        saved[wrapper, "hetero"] = hetero_gradients(rank, lambda layer, wrapper=wrapper: wrapped(layer, wrapper))

    by_hand = torch.nn.Sequential(Float8Linear(32, 32), model_of("delayed"))
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        gradients(by_hand, batch_of(rank))
    saved["collectives"] = all_reduce.call_count

    model = model_of("delayed")
    (model if rank else model[0])(batch_of(rank)).sum().backward()
    saved["a rank skips layers"] = list(model.buffers())

    alone, _ = dist.new_subgroups(1)
    for name, options in {"own group": {"process_group": alone}, "no reduction": {"reduce_amax": False}}.items():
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


def test_one_collective_for_all_layers(ranks):
    assert [saved["collectives"] for saved in ranks] == [1, 1]


def test_ranks_agree_when_one_skips_layers(ranks):
    assert_same_bits(*(saved["a rank skips layers"] for saved in ranks))
    assert ranks[0]["a rank skips layers"][-3][:, 0].all()


@pytest.mark.parametrize("scenario", ["own group", "no reduction"])
def test_a_rank_can_keep_to_itself(ranks, scenario):
    torch.testing.assert_close(ranks[1][scenario], train(model_of("delayed"), range(1, 8, RANKS)))
