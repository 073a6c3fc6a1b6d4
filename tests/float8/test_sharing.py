"""Layers that read one input share its cast, and what a step keeps and copies."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.float8.reference import assert_fp8_accuracy, batch_of, every_recipe, gradients
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, convert_to_float8


class Calls(TorchDispatchMode):
    """Each operator's name and arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op._schema.name.partition("::")[2], args))
        return op(*args, **kwargs or {})

    def came_cast(self):
        return [args[0].itemsize == 1 for name, args in self.calls if name == "_float8_linear"]


class Gated(torch.nn.Module):
    def __init__(self, width=32, inner=64, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up = (torch.nn.Linear(width, inner, False) for _ in range(2))
        self.down, self.between = torch.nn.Linear(inner, width, False), between

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(self.between(x)))


@every_recipe
@pytest.mark.parametrize("before", [lambda x: x, torch.sin], ids=["a leaf", "a result"])
def test_the_second_layer_takes_the_cast_and_no_bit_changes(device, recipe, before):
    model, apart = (convert_to_float8(Gated(between=f).to(device), recipe) for f in (lambda x: x, torch.clone))
    for step in range(3):
        with Calls() as called:
            actual = gradients(model, batch_of(step, device), lambda x: model(before(x)))
        assert called.came_cast() == [False, True, False]
        expected = gradients(apart, batch_of(step, device), lambda x: apart(before(x)))
        assert_same_bits([*actual, *model.buffers()], [*expected, *apart.buffers()])


def test_a_compiled_model_casts_a_shared_input_once():
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    torch.compile(convert_to_float8(Gated(), "current"), fullgraph=True, backend=backend)(batch_of(0))
    assert sum(node.target is torch.ops.tilewright._float8_cast.default for node in graphs[0].graph.nodes) == 2


def after_backward(first, second, x):
    (out := first(x)).sum().backward(retain_graph=True)
    x.data.neg_()
    return out


def after_a_dropped_result(first, second, x):
    first(x)
    x.data.neg_()


def in_place(first, second, x):
    out = first(x)
    x.neg_()
    return out


def by_the_same_layer(first, second, x):
    outs = first(x), second(x)
    x.data.neg_()
    return outs


def without_gradients(first, second, x):
    with torch.no_grad():
        out = first(x)
    x.data.neg_()
    return out


def frozen(first, second, x):
    first.weight.requires_grad_(False)
    out = first(x)
    x.data.neg_()
    return out


def with_new_data(first, second, x):
    out = first(x)
    x.data = -x.data
    return out


@pytest.mark.parametrize(
    "change",
    [after_backward, after_a_dropped_result, in_place, by_the_same_layer, without_gradients, frozen, with_new_data],
)
def test_a_changed_input_is_cast_again(device, change):
    first, second = (Float8Linear(32, 32, device=device, recipe="current") for _ in range(2))
    x = batch_of(0, device)
    _held = change(first, second, x)
    assert_same_bits([second(x)], [second(x.clone())])


def test_other_recipes_and_frozen_layers_beside_each_other(device):
    x = batch_of(0, device).requires_grad_().sin()
    layers = [
        Float8Linear(32, 32, device=device, recipe=recipe) for recipe in ("current", "rowwise", "rowwise", "mxfp8")
    ]
    layers[2].requires_grad_(False)
    assert_same_bits([layer(x) for layer in layers], [layer(x.clone()) for layer in layers])
    assert_fp8_accuracy(layers[1], x)


def test_another_stream_casts_for_itself(gpu):
    model, x = convert_to_float8(Gated().to(gpu), "current"), batch_of(0, gpu)
    torch.cuda.synchronize()
    with Calls() as called:
        _held = model.gate(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            model.up(x)
    assert called.came_cast() == [False, False]


@every_recipe
def test_a_pass_is_one_operator_for_any_count_of_tokens(device, recipe):
    layer, x = Float8Linear(64, 32, device=device, recipe=recipe), torch.randn(3, 7, 64, device=device).requires_grad_()
    x, grad = x.sin(), torch.randn(3, 7, 32, device=device)
    with Calls() as called:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
    names = [name for name, _ in called.calls if name not in ("new_empty", "detach", "zeros")]
    assert names[:2] == ["_float8_linear", "_float8_linear_backward"]
    assert recipe == "delayed" or len(names) == 2  # whose update of all layers follows


@every_recipe
@pytest.mark.parametrize("is_leaf", [False, True])
def test_keeps_a_byte_for_each_input_that_would_not_stay_anyway(device, recipe, is_leaf):
    layer, saved = Float8Linear(256, 512, device=device, recipe=recipe), []
    x = torch.ones(128, 256, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x if is_leaf else x + 1)
    extra = sum(tensor.nbytes for tensor in saved if tensor is not x and tensor is not layer.weight)
    assert extra < (100 if is_leaf else 1.05 * 128 * 256)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_the_peak_of_memory_is_below_bfloat16s(hopper, recipe):
    plain = torch.nn.Sequential(*(Gated(1024, 3072) for _ in range(3))).to(hopper, torch.bfloat16)
    x = torch.randn(4001, 1024, device=hopper, dtype=torch.bfloat16)

    def peak(model):
        for _ in range(2):  # cuBLAS keeps a workspace
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model(x).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(convert_to_float8(copy.deepcopy(plain), recipe)) < peak(plain)
