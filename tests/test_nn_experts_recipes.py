"""Training and storing expert-parallel layers as docs/experts.md says. The reference is one process on all the tokens.

Starting processes is slow, so each group runs every scenario, and the tests examine what they saved.
"""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from tests.helpers.processes import on_each_rank, whole
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Experts, expert_parallel_parameters

TOKENS, MAX_NORM = 32, 0.05
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1.0),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
    "fused": partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True),
}


class Model(torch.nn.Module):
    def __init__(self, group=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.experts = Experts(4, 16, 16, bias=True, process_group=group)
        self.router = torch.nn.Linear(16, 4)

    def forward(self, x):
        weights, index = self.router(x).softmax(-1).topk(2)
        return self.experts(x, index, weights)


def with_fsdp(model, names=None, **options):
    mesh = init_device_mesh(model.router.weight.device.type, (dist.get_world_size(),), mesh_dim_names=names)
    return fully_shard(model, mesh=mesh, ignored_params=expert_parallel_parameters(model), **options)


def with_private_ignore_list(model):
    """As version 0.1.0 advised."""
    names = [name for name, _ in model.experts.named_parameters("experts")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, told to ignore them": with_private_ignore_list,
    "fsdp": with_fsdp,
    "fsdp on a named mesh": partial(with_fsdp, names=("data",)),
}


def loss_of(model, step):
    x = torch.randn(TOKENS, 16, generator=torch.Generator().manual_seed(step))
    x = x.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else x
    x = x.to(next(model.parameters()).device)
    return (model(x).float() - x.flip(1)).square().mean()


def train(model, optimizer, steps):
    """The norms of the gradients, and the parameters."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        optimizer.step()
    return [torch.stack(whole(norms)), *whole(model.parameters())]


def trained(model, optimizer="adamw", steps=range(20)):
    return train(model, OPTIMIZERS[optimizer](model.parameters()), steps)


def gradients(model, autocast=False):
    for step in range(2):  # the second adds to the first
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = loss_of(model, step)
        loss.backward()
    return whole(parameter.grad for parameter in model.parameters())


def resumed(model, folder):
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return train(model, optimizer, range(10, 20))[1:]


def with_loss_scaling(model, rank):
    """An overflow in one rank's experts. Returns the parameters after that step and a good one."""
    scaler, optimizer = torch.amp.GradScaler("cpu"), OPTIMIZERS["sgd"](model.parameters())
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0)).backward()
        if overflows and rank == 1:
            next(model.parameters()).grad.to_local()[0, 0, 0] = torch.inf
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
    return whole(model.parameters())


def own_initialisation(model):
    gate_up, down, gate_up_bias, down_bias = model.experts.parameters()
    torch.nn.init.normal_(gate_up, std=0.02)
    torch.nn.init.xavier_uniform_(down)
    gate_up_bias.data.normal_()
    torch.nn.init.kaiming_uniform_(down_bias)
    return whole(model.parameters())


def norms_by_hand(model):
    loss_of(model, 0).backward()
    grad = next(model.parameters()).grad
    return [torch.tensor([norm.item() for norm in (grad.norm(), grad.data.norm(1), torch.norm(grad.detach()))])]


def error_of(call):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call()
    return str(caught.value)


def on_two_ranks(rank, folder):
    group, saved = dist.group.WORLD, {}
    for name, wrap in WRAPPERS.items():
        saved[name, "gradients"] = gradients(wrap(Model(group)))
        saved[name, "autocast"] = gradients(wrap(Model(group)), autocast=True)
        saved[name, "loss scaling"] = with_loss_scaling(wrap(Model(group)), rank)
        for optimizer in OPTIMIZERS:
            saved[name, optimizer] = trained(wrap(Model(group)), optimizer)
    saved["policy"] = gradients(with_fsdp(Model(group), mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    saved["one seed"] = whole(Model(group).parameters())
    saved["own initialisation"] = own_initialisation(Model(group))
    saved["norms by hand"] = norms_by_hand(DistributedDataParallel(Model(group)))

    for name in ("ddp", "fsdp"):
        model = WRAPPERS[name](Model(group))
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        train(model, optimizer, range(10))
        dcp.save(
            dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True)),
            checkpoint_id=folder / name,
        )
        saved[name, "resumed"] = resumed(WRAPPERS[name](Model(group, seed=1)), folder / name)
        options = StateDictOptions(full_state_dict=True)
        saved[name, "full"] = list(get_state_dict(model, optimizer, options=options)[0].values())

    stored, model = Model(group), Model(group, seed=1)
    optimizers = [OPTIMIZERS["adamw"](each.parameters()) for each in (stored, model)]
    train(DistributedDataParallel(stored), optimizers[0], range(10))
    for source, target in [(stored, model), optimizers]:
        target.load_state_dict(tree_map_only(DTensor, DTensor.to_local, source.state_dict()))
    saved["plain moments"] = train(DistributedDataParallel(model), optimizers[1], range(10, 20))[1:]

    full = Model().state_dict()
    torch.save(Model(group).state_dict(), folder / f"part-{rank}.pt")
    dist.barrier()
    states = {
        "the full tensors": full,
        "a plain shard": {key: value.chunk(2)[rank] if "experts" in key else value for key, value in full.items()},
        "its own file": torch.load(folder / f"part-{rank}.pt"),
    }
    for name, state in states.items():
        for assign in (False, True):
            with torch.device("meta" if assign else "cpu"):
                model = Model(group, seed=1)
            model.load_state_dict({key: value.clone() for key, value in state.items()}, assign=assign)
            saved[name, assign] = trained(DistributedDataParallel(model))

    with torch.device("meta"):
        model = Model(group)
    optimizer = OPTIMIZERS["adamw"](model.to_empty(device="cpu").parameters())
    model.double().load_state_dict(full)
    saved["moved"] = train(DistributedDataParallel(model.float()), optimizer, range(20))

    layer, ids = Model(group).experts, torch.tensor([[0, 7 if rank else 4]])
    saved["errors"] = {
        "fully_shard": error_of(lambda: fully_shard(Model(group), mesh=init_device_mesh("cpu", (2,)))),
        "another rank's file": error_of(
            lambda: Model(group).load_state_dict(torch.load(folder / f"part-{1 - rank}.pt"))
        ),
        "other experts": error_of(lambda: layer.load_state_dict(Experts(3, 16, 16, True).state_dict())),
        "a bad id": error_of(lambda: layer(torch.ones(1, 16), ids, torch.ones(1, 2))),
    }
    return saved


def on_four_ranks(rank, folder):
    copies, saved = init_device_mesh("cpu", (2, 2)), {}
    for name in ("ddp", "fsdp"):
        saved[name, "resumed"] = resumed(WRAPPERS[name](Model(dist.group.WORLD, seed=1)), folder / name)
        saved[name, "resumed with copies"] = resumed(WRAPPERS[name](Model(copies, seed=1)), folder / name)
        saved[name, "copies"] = trained(WRAPPERS[name](Model(copies)))
    saved["other seeds"] = whole(Model(copies, seed=rank).experts.parameters())
    on_two = Model(copies.get_group(1))
    saved["part of the ranks"] = [error_of(partial(WRAPPERS[name], on_two)) for name in ("ddp", "fsdp")]
    return saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def two(tmp_path_factory, folder):
    return on_each_rank(partial(on_two_ranks, folder=folder), tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def four(tmp_path_factory, folder, two):
    return on_each_rank(partial(on_four_ranks, folder=folder), tmp_path_factory.mktemp("four"), ranks=4)


def assert_all_match(ranks, scenario, expected):
    for saved in ranks:
        torch.testing.assert_close(saved[scenario], expected, rtol=1e-3, atol=1e-5)
        assert_same_bits(saved[scenario], ranks[0][scenario])


def assert_near_in_bfloat16(actual, expected):
    assert [tensor.dtype for tensor in actual] == [torch.float32] * len(expected)
    assert all((ours - exact).norm() < 0.1 * exact.norm() for ours, exact in zip(actual, expected, strict=True))


@pytest.mark.parametrize("wrapper", WRAPPERS)
class TestWrapped:
    def test_gradients_are_those_of_the_mean_loss(self, two, wrapper):
        assert_all_match(two, (wrapper, "gradients"), gradients(Model()))

    @pytest.mark.parametrize("optimizer", OPTIMIZERS)
    def test_training_with_clipping(self, two, wrapper, optimizer):
        expected = trained(Model(), optimizer)
        assert expected[0].min() > MAX_NORM
        assert_all_match(two, (wrapper, optimizer), expected)

    def test_autocast(self, two, wrapper):
        assert_near_in_bfloat16(two[0][wrapper, "autocast"], gradients(Model()))

    def test_all_ranks_skip_a_step_that_overflows_on_one(self, two, wrapper):
        assert_all_match(two, (wrapper, "loss scaling"), trained(Model(), "sgd", range(1))[1:])


def test_a_mixed_precision_policy(two):
    assert_near_in_bfloat16(two[0]["policy"], gradients(Model()))


def test_one_seed_gives_the_model_of_one_process(two):
    assert_all_match(two, "one seed", whole(Model().parameters()))
    assert len(two[0]["one seed"][0].unique(dim=0)) == 4
    assert_all_match(two, "own initialisation", own_initialisation(Model()))


def test_norms_by_hand_are_of_all_experts(two):
    assert_all_match(two, "norms by hand", norms_by_hand(Model()))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(two, four, folder, wrapper):
    expected = trained(Model())[1:]
    assert_all_match(two, (wrapper, "resumed"), expected)
    assert_all_match(four, (wrapper, "resumed"), expected)
    assert_all_match(four, (wrapper, "resumed with copies"), expected)
    torch.testing.assert_close(resumed(Model(seed=1), folder / wrapper), expected, rtol=1e-3, atol=1e-5)
    assert_all_match(two, (wrapper, "full"), trained(Model(), steps=range(10))[1:])


@pytest.mark.parametrize("state", ["the full tensors", "a plain shard", "its own file"])
@pytest.mark.parametrize("assign", [False, True])
def test_other_state_dicts_load(two, state, assign):
    assert_all_match(two, (state, assign), trained(Model()))


def test_a_run_resumes_from_each_rank_s_plain_tensors(two):
    """As version 0.1.0 stored the model and the optimizer."""
    assert_all_match(two, "plain moments", trained(Model())[1:])


def test_moving_keeps_the_parameters(two):
    assert_all_match(two, "moved", trained(Model()))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_copies_of_the_experts(four, wrapper):
    assert_all_match(four, (wrapper, "copies"), trained(Model()))


def test_copies_start_equal_whatever_the_seeds(four):
    assert_same_bits(four[0]["other seeds"], four[3]["other seeds"])


def test_errors_name_the_right_call(two, four):
    errors = two[1]["errors"]
    assert "ignored_params=tilewright.nn.expert_parallel_parameters(model)" in errors["fully_shard"]
    assert "must hold the experts of rank 1 of 2" in errors["another rank's file"]
    assert "gate_up_proj must have shape [4, 32, 16], or [2, 32, 16] for this rank, got [3" in errors["other experts"]
    for error in four[0]["part of the ranks"]:
        assert "got [0, 1]. For several copies of the experts, pass init_device_mesh(" in error


def test_a_bad_id_raises_on_every_rank(two):
    assert [saved["errors"]["a bad id"].rpartition("got ")[2] for saved in two] == ["another id on rank 1", "7"]
