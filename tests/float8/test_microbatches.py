"""The casts that micro-batches share, and training steps in CUDA graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.float8.reference import assert_fp8_accuracy, batch_of, every_recipe, gradients, model_of, plain_model
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, convert_to_float8, float8_microbatch


@every_recipe
@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_flag_changes_no_bit(device, recipe, as_tensor):
    model, twin = model_of(recipe, device, history_length=1), model_of(recipe, device, history_length=1)
    for step in range(6):
        first = step % 3 == 0
        if first:
            for parameter in [*model.parameters(), *twin.parameters()]:
                parameter.detach().neg_()  # which keeps its amax
        with float8_microbatch(model, torch.tensor(first, device=device) if as_tensor else first):
            actual = gradients(model, batch_of(step, device))
        assert_same_bits(actual, gradients(twin, batch_of(step, device)))


@every_recipe
@pytest.mark.parametrize("flag", [bool, torch.tensor])
def test_a_later_micro_batch_does_not_read_the_weight(device, recipe, flag):
    layer, x = Float8Linear(32, 32, device=device, recipe=recipe), batch_of(0, device).requires_grad_()
    layer(x, flag(True)).sum().backward()
    first = x.grad.clone()
    layer.weight.data.fill_(torch.inf)
    for _ in range(2):
        layer(x, flag(False)).sum().backward()
    torch.testing.assert_close(x.grad, 3 * first, rtol=0.1, atol=0.1)
    assert layer(x, flag(True)).isnan().all()


class ThroughData(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.sign())


def by_hand(layer, set_to_none=True):
    layer.weight.data.neg_()
    layer.zero_grad(set_to_none)


UPDATES = {
    "SGD": lambda layer: torch.optim.SGD(layer.parameters(), lr=1).step(),
    "fused AdamW": lambda layer: torch.optim.AdamW(layer.parameters(), lr=1, fused=True).step(),
    "an optimizer that writes through data": lambda layer: ThroughData(layer.parameters()).step(),
    "by hand": by_hand,
    "by hand, with gradients of zeros": partial(by_hand, set_to_none=False),
    "in place": lambda layer: layer.weight.detach().neg_(),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "a state dict": lambda layer: layer.load_state_dict(layer.state_dict() | {"weight": -layer.weight}),
}


@every_recipe
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_later_micro_batch_sees_new_weights(device, recipe, update, as_tensor):
    layer, x = Float8Linear(64, 64, device=device, recipe=recipe), torch.randn(64, 64, device=device)
    flag = partial(torch.tensor, device=device) if as_tensor else bool
    layer(x, flag(True)).sin().sum().backward()
    UPDATES[update](layer)
    assert_fp8_accuracy(layer, x, is_first_microbatch=flag(False))


@every_recipe
def test_checkpointing_may_recompute_outside_the_block(device, recipe):
    model, twin = model_of(recipe, device), model_of(recipe, device)

    def forward(x):
        with float8_microbatch(model, True):
            return checkpoint(model, x, use_reentrant=False)

    assert_same_bits(gradients(model, batch_of(0, device), forward), gradients(twin, batch_of(0, device)))


def captured(step, *models):
    """A graph of the first model's step, and its results. The others only warm up alike."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for model in 3 * models:
            step(model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        return graph, step(models[0])


@every_recipe
@pytest.mark.parametrize("as_tensor", [False, True])
def test_one_cuda_graph_serves_every_micro_batch(gpu, recipe, as_tensor):
    model, twin = model_of(recipe, gpu), model_of(recipe, gpu)
    x, first = batch_of(0, gpu), torch.ones((), device=gpu)

    def step(model):
        with float8_microbatch(model, first if as_tensor else False):
            return gradients(model, x)

    graph, results = captured(step, model, twin)
    for index in range(4):
        x.copy_(batch_of(index) * 10.0 ** (index % 3 - 1))
        first.fill_(index % 2)
        for parameter in [*model.parameters(), *twin.parameters()]:
            parameter.detach().mul_(0.9)
        graph.replay()
        assert_same_bits([*results, *model.buffers()], [*gradients(twin, x), *twin.buffers()])


CHANGES = {
    "its own state dict": lambda model, gpu: model.load_state_dict(model.state_dict()),
    "a plain state dict": lambda model, gpu: model.load_state_dict(plain_model(gpu).state_dict()),
    "assigned buffers": lambda model, gpu: model.load_state_dict(
        {key: value.clone() for key, value in model.named_buffers()}, strict=False, assign=True
    ),
    "to the same device": lambda model, gpu: model.to(gpu),
    "reset": lambda model, gpu: model[0].reset_parameters(),
    "converted again": lambda model, gpu: convert_to_float8(model, "current"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_writes_to_no_freed_memory(gpu, change):
    model, x, first = model_of("delayed", gpu), batch_of(0, gpu), torch.ones((), device=gpu)

    def step(model):
        with float8_microbatch(model, first):
            return gradients(model, x)

    graph, results = captured(step, model)
    CHANGES[change](model, gpu)
    others = []
    for stream in (torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(32))):  # each has its own blocks
        with torch.cuda.stream(stream):
            others += [torch.full([size], 7.0, device=gpu) for size in [1024, 512, 3] for _ in range(30)]
    torch.cuda.synchronize()
    graph.replay()
    assert (torch.cat(others) == 7).all()
    expected = plain_model(gpu)
    expected.load_state_dict(model.state_dict(), strict=False)
    assert (results[0] - expected(x)).norm() < 0.1 * results[0].norm()
