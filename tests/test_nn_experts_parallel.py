"""tilewright.nn.Experts over several processes: expert parallelism, DDP and FSDP2.

Starting processes is slow, so one pair runs every scenario, and the tests examine what they saved.
"""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.helpers.processes import RANKS, on_each_rank, whole
from tests.helpers.promises import assert_reproducible, assert_same_bits
from tests.moe.fp8_reference import assert_matches_fp8_formula
from tests.moe.reference import Layer, experts_formula
from tests.test_nn_experts_recipes import OPTIMIZERS, Model, trained, with_fsdp
from tilewright.nn import Experts

EXPERTS, WIDTH, INNER = 6, 64, 48
OPTIONS = {"activation": "gelu", "limit": 1.5}
PARAMETERS = ["gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"]
# Each rank's number of tokens, and the range of their ids.
ROUTES = {
    "mixed": ([37, 20], (0, EXPERTS)),
    "ids of no expert": ([20, 37], (-1, EXPERTS + 1)),
    "a rank receives nothing": ([20, 37], (0, EXPERTS // 2)),
    "a rank has no tokens": ([0, 37], (0, EXPERTS)),
    "a rank neither has nor receives": ([37, 0], (0, EXPERTS // 2)),
    "no id names an expert": ([5, 3], (EXPERTS, EXPERTS + 1)),
    "no tokens at all": ([0, 0], (0, EXPERTS)),
}
WRAPPERS = ["ddp", "fsdp"]


def layer_of(route, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    tokens, ids = ROUTES[route]
    return Layer.random(device, dtype, sum(tokens), EXPERTS, 3, WIDTH, INNER, bias=True, ids=ids, **OPTIONS)


def with_exact_weights(layer):
    """Ranks apply the routing weights before the gradient's cast, and one process after. Powers of two round alike."""
    layer.operands[1] = layer.operands[1].round().exp2()
    return layer


def module_of(layer, group, **options):
    parameters = layer.operands[2:]
    module = Experts(
        EXPERTS, WIDTH, INNER, True, layer.grad.device, layer.grad.dtype, process_group=group, **OPTIONS, **options
    )
    module.load_state_dict(dict(zip(PARAMETERS, parameters, strict=True)))
    return module


def train(module, layer, tokens, rank, wants_hidden=True, forward=None):
    """This rank's part of what Layer.check expects."""
    hidden, weights, index, grad = (
        t.split(tokens)[rank].clone() for t in (*layer.operands[:2], layer.index, layer.grad)
    )
    module.zero_grad()
    out = (module if forward is None else forward)(hidden.requires_grad_(wants_hidden), index, weights.requires_grad_())
    out.backward(grad)
    # An expert-parallel gradient is that of the mean of the ranks' losses, and the reference's that of their sum.
    grads = [parameter.grad for parameter in module.parameters()]
    held = [
        grad.to_local() * len(tokens) if isinstance(module, Experts) and grad is not None else grad for grad in grads
    ]
    return [out.detach(), hidden.grad, weights.grad, *held]


class Block(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        torch.manual_seed(2)
        self.before = torch.nn.Linear(WIDTH, WIDTH)
        self.experts = experts

    def forward(self, hidden, index, weights):
        return self.experts(self.before(hidden), index, weights)


def data_parallel_gradients(wrapper, rank):
    """Without expert parallelism."""
    layer = layer_of("mixed")
    block = Block(module_of(layer, None))
    if wrapper == "ddp":
        block = DistributedDataParallel(block)
    else:
        fully_shard(block, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    return whole(train(block, layer, ROUTES["mixed"][0], rank)[3:])


def run_scenarios(rank):
    group, saved = dist.group.WORLD, {}
    for route, (tokens, _) in ROUTES.items():
        layer = layer_of(route)
        saved[route] = train(module_of(layer, group), layer, tokens, rank)

    layer = with_exact_weights(layer_of("mixed"))
    saved["in FP8"] = train(module_of(layer, group, recipe="blockwise"), layer, ROUTES["mixed"][0], rank)
    layer = layer_of("mixed")
    module = module_of(layer, group)
    step = partial(train, module, layer, ROUTES["mixed"][0], rank)
    saved["again"] = step()
    saved["compiled"] = step(forward=torch.compile(module, backend="aot_eager"))
    saved["checkpointed"] = step(forward=partial(torch.utils.checkpoint.checkpoint, module, use_reentrant=False))
    saved["autocast"] = step(forward=torch.autocast("cpu", torch.bfloat16)(module.forward))
    module.requires_grad_(False)
    saved["only rank 1 wants a gradient"] = step(wants_hidden=rank == 1)

    for wrapper in WRAPPERS:
        saved[wrapper] = data_parallel_gradients(wrapper, rank)
    with pytest.raises(ValueError) as refusal:
        Experts(5, WIDTH, INNER, process_group=group)
    saved["texts"] = str(refusal.value), repr(module)
    return saved


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_each_rank(run_scenarios, tmp_path_factory.mktemp("ranks"))


def joined(ranks, scenario):
    return [torch.cat(parts) for parts in zip(*(saved[scenario] for saved in ranks), strict=True)]


@pytest.mark.parametrize("route", ROUTES)
def test_two_ranks_match_one_process(ranks, route):
    layer_of(route).check(joined(ranks, route))


def test_in_fp8(ranks):
    layer, results = with_exact_weights(layer_of("mixed")), joined(ranks, "in FP8")
    # The routing weights' gradient comes from the second GEMM's result here, and so has other roundings.
    exact = layer.formula(torch.Tensor.double, **OPTIONS)[2]
    assert (results[2] - exact).norm() < 0.06 * exact.norm()
    assert_matches_fp8_formula(layer, [*results[:2], None, *results[3:]])


@pytest.mark.parametrize("scenario", ["again", "compiled", "checkpointed"])
def test_the_same_bits(ranks, scenario):
    assert_same_bits(joined(ranks, scenario), joined(ranks, "mixed"))


def test_autocast(ranks):
    layer, actual = layer_of("mixed"), joined(ranks, "autocast")
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16] + [torch.float32] * 6
    exact, baseline = (layer.formula(cast, **OPTIONS) for cast in (torch.Tensor.double, torch.Tensor.bfloat16))
    for ours, expected, plain in zip(actual, exact, baseline, strict=True):
        assert (ours - expected).norm() <= 2 * (plain - expected).norm()


def test_a_rank_that_wants_no_gradient_still_serves_the_other(ranks):
    first, second = (saved["only rank 1 wants a gradient"] for saved in ranks)
    assert first[1] is None
    assert_same_bits(second[:3], ranks[1]["mixed"][:3])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_data_parallel_gradients_are_those_of_the_mean_loss(ranks, wrapper):
    layer = layer_of("mixed", dtype=torch.float32)
    block = Block(module_of(layer, None)).double()
    hidden, weights = (tensor.double() for tensor in layer.operands[:2])
    (out,) = experts_formula(layer.index, block.before(hidden), weights, *block.experts.parameters(), **OPTIONS)
    expected = [grad.float() for grad in torch.autograd.grad(out, list(block.parameters()), layer.grad / RANKS)]
    for saved in ranks:
        torch.testing.assert_close(saved[wrapper], expected, rtol=1e-4, atol=1e-4)


def test_refusal_and_repr(ranks):
    assert ranks[0]["texts"] == (
        "num_experts must be a multiple of process_group's 2 ranks, got 5",
        "Experts(6, 64, 48, bias=True, activation='gelu', limit=1.5, ranks=2)",
    )


@pytest.fixture
def nccl_group(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/rendezvous", world_size=1, rank=0, device_id=gpu)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, with_fsdp], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_recipes_on_one_nccl_rank(gpu, request, wrap, optimizer):
    """Built on the CPU and moved. On a GPU torch's optimizers take whole lists of tensors by default."""
    expected = trained(Model(), optimizer, range(5))
    model = wrap(Model(request.getfixturevalue("nccl_group")).to(gpu))
    torch.testing.assert_close(trained(model, optimizer, range(5)), expected, rtol=1e-3, atol=1e-4, check_device=False)


def test_one_nccl_rank(gpu, nccl_group):
    for route in ("no tokens at all", "no id names an expert", "ids of no expert"):
        layer = layer_of(route, gpu)
        step = partial(train, module_of(layer, nccl_group), layer, [len(layer.index)], 0)
        layer.check(step())

    layer = layer_of("mixed", gpu, torch.bfloat16)
    module = module_of(layer, nccl_group)
    step = partial(train, module, layer, [len(layer.index)], 0)
    exact, baseline = (layer.formula(cast, **OPTIONS) for cast in (torch.Tensor.double, torch.Tensor.bfloat16))
    for ours, expected, plain in zip(step(), exact, baseline, strict=True):
        assert (ours - expected).norm() <= 2 * (plain - expected).norm()
    assert_reproducible(step, gpu)

    try:
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing CUDA operation") as caught:
            out = module(layer.operands[0].requires_grad_(), layer.index, layer.operands[1])
        assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 1
        torch.cuda.set_sync_debug_mode("error")
        out.backward(layer.grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
