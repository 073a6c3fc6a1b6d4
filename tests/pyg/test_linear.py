import copy
import pickle
import random

import pytest
import torch
from torch_geometric.nn import HeteroDictLinear, HeteroLinear, HGTConv

import tilewright
from tests.helpers import promises
from tests.helpers.accuracy import assert_matches_formula
from tests.pyg.compare import assert_matches_pyg, random_hetero_graph, step
from tilewright.integrations.pyg import enable
from tilewright.integrations.pyg._linear import _FEWEST_GROUPED as FEWEST_GROUPED

NODES = {"author": 9, "paper": 20, "venue": 3, "field": 5, "loner": 4}
EDGES = [
    ("author", "writes", "paper"),
    ("paper", "in", "venue"),
    ("paper", "cites", "paper"),
    ("paper", "by", "author"),
    ("loner", "likes", "field"),
]


@pytest.fixture(autouse=True)
def few_types_are_grouped(monkeypatch):
    monkeypatch.setattr("tilewright.integrations.pyg._linear._FEWEST_GROUPED", 4)


@pytest.mark.parametrize("seed", range(20))
def test_hetero_linear(device, seed):
    choose = random.Random(seed).choice
    width, types, rows = choose([5, 64]), choose([1, 7, 40]), choose([1, 30, 500])
    is_sorted, options = choose([False, True]), {"bias": choose([False, True])}
    sizes = (choose([-1, width]), choose([3, 32]), types, is_sorted)
    layer, twin = (HeteroLinear(*sizes, **options).to(device) for _ in range(2))
    if sizes[0] > 0:
        layer.load_state_dict(twin.state_dict())
    type_vec = torch.randint(choose([0, types // 2]), types, (rows,), device=choose([device, "cpu"]))
    type_vec = type_vec.sort().values if is_sorted else type_vec
    assert_matches_pyg(layer, torch.randn(rows, width, device=device), type_vec, twin=twin)


@pytest.mark.parametrize("seed", range(12))
def test_dict_linear(device, seed):
    choose = random.Random(seed).choice
    widths = {name: choose([3, 16, 40]) for name in "abcdef"}
    lazy, options = choose([False, True]), {"bias": choose([False, True])}
    layer, twin = (
        HeteroDictLinear(dict.fromkeys(widths, -1) if lazy else widths, 8, **options).to(device) for _ in "12"
    )
    if not lazy:
        layer.load_state_dict(twin.state_dict())
    shapes = [(7,), (30,), (4, 3), (1,)] + [(0,), (0, 2), ()] * (not lazy)
    keys = random.Random(seed).sample(list(widths), 6 if lazy else choose([4, 6]))
    x = {key: torch.randn(*choose(shapes), widths[key], device=device) for key in keys}
    assert_matches_pyg(layer, x, uses="grouped_matmul", twin=twin)


def test_dict_linear_leaves_unused_types_without_gradients(device):
    layer, x = HeteroDictLinear(4, 4, list("abcd")).to(device), dict.fromkeys("abcd", torch.ones(2, 4, device=device))
    with enable():
        layer(x)["b"].relu_().sum().backward()
    assert [name for name, value in layer.named_parameters() if value.grad is not None] == [
        "lins.b.weight",
        "lins.b.bias",
    ]


@pytest.mark.parametrize(("types", "uses"), [(15, None), (16, "grouped_matmul")])
def test_dict_linear_groups_only_many_types(device, types, uses, monkeypatch):
    monkeypatch.setattr("tilewright.integrations.pyg._linear._FEWEST_GROUPED", FEWEST_GROUPED)
    x = {f"type{index}": torch.randn(2, 4, device=device) for index in range(types)}
    assert_matches_pyg(HeteroDictLinear(4, 4, list(x)).to(device), x, uses=uses)


def test_dict_linear_runs_hooks(device):
    layer = HeteroDictLinear(4, 4, list("abcd")).to(device)
    layer.lins["c"].register_forward_hook(lambda module, inputs, out: -out)
    assert_matches_pyg(layer, {key: torch.randn(2, 4, device=device) for key in "abcd"}, uses=None)


@pytest.mark.parametrize(("heads", "width", "used"), [(1, 16, 5), (4, 16, 5), (2, 7, 5), (4, 16, 2)])
def test_hgt(device, heads, width, used):
    conv = HGTConv(width, 16, (list(NODES), EDGES), heads).to(device)
    assert_matches_pyg(conv, *random_hetero_graph(device, NODES, width, EDGES[-used:]))


def test_hgt_takes_edge_types_in_any_order(device):
    conv = HGTConv(8, 8, (list(NODES), EDGES), 2).to(device)
    x, edges = random_hetero_graph(device, NODES, 8, EDGES)
    expected = conv(x, edges)
    with enable():
        torch.testing.assert_close(conv(x, dict(reversed(edges.items()))), expected)


def each_layer(device):
    x, edges = random_hetero_graph(device, NODES, 8, EDGES)
    yield HeteroLinear(8, 4, 3).to(device), (x["paper"], torch.randint(3, (20,), device=device))
    yield HeteroDictLinear(8, 4, list(NODES)).to(device), (x,)
    yield HGTConv(8, 8, (list(NODES), EDGES), 2).to(device), (x, edges)


def test_autocast_keeps_the_dtypes(device):
    for (layer, args), uses in zip(each_layer(device), ["segment_matmul", *["grouped_matmul"] * 2], strict=True):
        with torch.autocast(device.type, torch.bfloat16):
            assert_matches_pyg(layer, *args, uses=uses, tolerance=0.15)


def test_they_compile(device):
    torch.compiler.reset()
    for layer, args in each_layer(device):
        expected = step(layer, args)
        with enable():
            actual = step(layer, args, torch.compile(layer, fullgraph=True, backend="aot_eager"))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("types", "rows"), [(5, 0), (5, 300), (9000, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_our_own_layer(device, dtype, types, rows, is_sorted):
    layer = tilewright.nn.HeteroLinear(8, 16, types, is_sorted, device=device, dtype=dtype)
    type_vec = torch.randint(types, (rows,), device=device)
    type_vec = type_vec.sort().values if is_sorted else type_vec
    x, grad = (torch.randn(rows, width, device=device, dtype=dtype) for width in (8, 16))
    assert_matches_formula(
        lambda x, weight, bias: [torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x, type_vec))],
        lambda x, weight, bias: [(x[:, None] @ weight[type_vec])[:, 0] + bias[type_vec]],
        [x, layer.weight, layer.bias],
        [grad],
    )


@pytest.mark.parametrize("bias", [False, True])
def test_our_own_layer_has_pygs_state_and_can_be_copied(bias):
    theirs, args = HeteroLinear(8, 4, 3, bias=bias), (torch.randn(9, 8), torch.randint(3, (9,)))
    with torch.device("meta"):
        ours = tilewright.nn.HeteroLinear(8, 4, 3, bias=bias)
    ours.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    exported = torch.export.export(ours, args).module()
    for layer in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), exported, torch.jit.script(ours)):
        torch.testing.assert_close(layer(*args), theirs(*args))
    assert ours.bfloat16()(args[0].bfloat16(), args[1]).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("is_sorted", "types", "message"),
    [
        (False, [0, 3, 1], "type_vec must be within 0..2, got 3"),
        (True, [-1, 0, 1], "type_vec must be within 0..2, got -1"),
        (True, [0, 2, 1], "type_vec must be sorted, as is_sorted=True, got 1 after 2 at 2"),
    ],
)
def test_bad_types(device, is_sorted, types, message, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    layer = tilewright.nn.HeteroLinear(4, 4, 3, is_sorted, device=device)
    args = (torch.ones(3, 4, device=device), torch.tensor(types, device=device))
    if device.type == "cuda":
        assert layer(*args).isnan().any()
    else:
        with pytest.raises(ValueError, match=message):
            layer(*args)


def test_bad_shapes():
    layer, types = tilewright.nn.HeteroLinear(4, 4, 3), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"x must have shape \[N, 4\], got \[3, 5\]"):
        layer(torch.ones(3, 5), types)
    with pytest.raises(ValueError, match=r"type_vec must have shape \[2\], .* got \[3\]"):
        layer(torch.ones(2, 4), types)
    with pytest.raises(TypeError, match="type_vec must hold integers"):
        layer(torch.ones(3, 4), types.float())
    with pytest.raises(ValueError, match="in_channels must be positive, got -1"):
        tilewright.nn.HeteroLinear(-1, 4, 3)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_our_own_layer_never_waits(gpu, is_sorted, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    layer = tilewright.nn.HeteroLinear(64, 64, 30, is_sorted, device=gpu)
    args = (torch.randn(900, 64, device=gpu), torch.arange(900, device=gpu) // 30)
    promises.assert_never_waits(lambda: layer(*args).sum().backward())
