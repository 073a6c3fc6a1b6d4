"""Tensor parallelism on four gloo ranks, alone and with FSDP2. They run every scenario, and the tests examine those."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from tests.float8.reference import RECIPES, every_recipe
from tests.helpers.processes import on_each_rank, whole
from tests.helpers.promises import assert_same_bits
from tilewright.nn import convert_to_float8

STEPS = 20
PER_TENSOR = ("delayed", "current")
SHARDED = {"delayed": {}, "blockwise": {}, "current": {"gather_in_float8": True}}


def model_of(recipe, **options):
    torch.manual_seed(1)
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 32), torch.nn.Linear(32, 80), torch.nn.Tanh(), torch.nn.Linear(80, 32)
    )
    return convert_to_float8(model, recipe, **options) if recipe else model


def parallel(model, mesh):
    """It takes and gives a rank's share of each sequence."""
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, plan)


def batch_of(step):
    return torch.randn(4, 12, 32, generator=torch.Generator().manual_seed(step))


def gradients(model, x):
    out = model(x := x.clone().requires_grad_())
    out.square().sum().backward()
    return whole([out, x.grad, *(parameter.grad for parameter in model.parameters())])


def train(model, optimizer, steps, share=lambda x: x, scale=1):
    """Returns the losses of this share. FSDP2 takes the mean of its ranks', and tensor parallelism their sum."""
    losses = []
    for step in steps:
        x = share(batch_of(step))
        loss = (model(x) - x.sin()).square().mean()
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


def run_scenarios(folder, rank):
    mesh, saved = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), {}
    tokens = batch_of(0).chunk(2, 1)[rank % 2]
    for recipe in RECIPES:
        saved[recipe] = gradients(parallel(model_of(recipe), mesh["tensor"]), tokens)
    with pytest.raises(ValueError) as refusal:
        parallel(model_of("current"), mesh["tensor"])[0].forward(tokens)
    saved["refusal"] = str(refusal.value)

    def sharded(recipe):
        model = fully_shard(parallel(model_of(recipe, **SHARDED[recipe]), mesh["tensor"]), mesh=mesh["data"])
        return model, optimizer_of(model)

    go_on = partial(train, share=lambda x: x.chunk(2)[rank // 2].chunk(2, 1)[rank % 2], scale=0.5)
    for recipe in SHARDED:
        first, second = sharded(recipe), sharded(recipe)
        early = go_on(*first, range(STEPS // 2))
        dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=folder / recipe)
        dcp.load(state := dict(enumerate(get_state_dict(*second))), checkpoint_id=folder / recipe)
        set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
        saved[recipe, "losses"] = [
            torch.cat([early, go_on(*each, range(STEPS // 2, STEPS))]) for each in (first, second)
        ]
    return saved


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return on_each_rank(partial(run_scenarios, folder), folder, 4)


@every_recipe
def test_the_three_styles_match_one_process(ranks, recipe):
    """Powers of two round a shard as they do the whole. A shard's own scale rounds differently, and as well."""
    pair = [saved[recipe] for saved in ranks[:2]]
    results = [torch.cat([pair[0][index], pair[1][index]], 1) for index in range(2)] + pair[0][2:]
    alone, exact = (gradients(model_of(each), batch_of(0)) for each in (recipe, None))
    for actual, in_fp8, unrounded in zip(results, alone, exact, strict=True):
        rounding = (in_fp8 - unrounded).norm()
        if recipe in PER_TENSOR:
            assert (actual - unrounded).norm() < 1.5 * rounding
        else:
            assert (actual - in_fp8).norm() < 0.1 * rounding


@pytest.mark.parametrize("recipe", SHARDED)
def test_with_fsdp_it_follows_one_process_and_resumes(ranks, recipe):
    model = model_of(recipe)
    alone = train(model, optimizer_of(model), range(STEPS))
    assert alone[-1] < 0.7 * alone[0]
    losses = [sum(saved[recipe, "losses"][index] for saved in ranks) / 4 for index in range(2)]
    for each in losses:
        torch.testing.assert_close(each, alone, rtol=0.02, atol=0)
    if recipe != "delayed":  # whose ranks all resume with one's history
        assert_same_bits(losses[:1], losses[1:])


def test_a_plain_input_is_refused(ranks):
    assert "input must be a DTensor on the weight's mesh" in ranks[0]["refusal"]
