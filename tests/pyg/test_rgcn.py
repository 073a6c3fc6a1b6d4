import random

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.nn import RGCNConv

from tests.helpers import promises
from tests.pyg.compare import assert_matches_pyg, random_graph, step
from tilewright.integrations.pyg import enable


def test_the_mean_is_taken_for_each_relation(device):
    conv = RGCNConv(1, 1, 2, root_weight=False, bias=False).to(device)
    torch.nn.init.ones_(conv.weight)
    x, edge_index, edge_type = [[0.0], [1.0], [3.0], [10.0]], [[1, 2, 3], [0, 0, 0]], [0, 0, 1]
    with enable():
        out = conv(*(torch.tensor(values, device=device) for values in (x, edge_index, edge_type)))
    assert out.flatten().tolist() == [12, 0, 0, 0]


@pytest.mark.parametrize("seed", range(48))
def test_a_sweep_of_options(device, seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    bipartite, relations, width = choose([False, True]), choose([1, 3, 9]), choose([6, 12, 48])
    options = {
        "aggr": choose(["mean", "mean", "add", "sum", "max", "min"]),
        "flow": "source_to_target" if bipartite else choose(["source_to_target", "target_to_source"]),
        **{name: choose([False, True]) for name in ("root_weight", "bias", "is_sorted")},
        **choose([{}, {"num_bases": 2}, {"num_blocks": 3}]),
    }
    conv = RGCNConv((width, 5) if bipartite else width, choose([3, 24]), relations, **options).to(device)
    sources = choose([1, 7, 40])
    targets = choose([2, 25]) if bipartite else sources
    x = torch.randn(sources, width, device=device)
    x = (x, torch.randn(targets, 5, device=device)) if bipartite else x
    edge_index, edge_type = random_graph(device, sources, targets, choose([relations, 1]), choose([0, 1, 30, 300]))
    edge_type = edge_type.sort().values if options["is_sorted"] else edge_type
    assert_matches_pyg(conv, x, edge_index, edge_type, uses="gather_sum", tolerance=1e-3)


def small_case(device, layer=RGCNConv, **options):
    conv = layer(8, 8, 3, **options).to(device)
    return conv, torch.randn(8, 8, device=device), *random_graph(device, 8, 8, 3, 40)


def test_kinds_of_edge_index(device):
    conv, x, edge_index, edge_type = small_case(device)
    assert_matches_pyg(conv, x, EdgeIndex(edge_index, sparse_size=(8, 8)), edge_type)
    with enable():
        promises.assert_same_bits([conv(x, edge_index.int(), edge_type.int())], [conv(x, edge_index, edge_type)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_dtypes(device, dtype):
    conv, x, *graph = small_case(device)
    assert_matches_pyg(conv.to(dtype), x.to(dtype), *graph, tolerance=1e-10 if dtype == torch.float64 else 0.15)


@pytest.mark.parametrize(
    "options", [{}, {"num_bases": 2}, {"num_blocks": 2, "root_weight": False, "bias": False}], ids=str
)
def test_autocast(device, options):
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_pyg(*small_case(device, **options), tolerance=0.15)


class Doubling(RGCNConv):
    def message(self, x_j: torch.Tensor) -> torch.Tensor:
        return 2 * x_j


class Renamed(RGCNConv):
    pass


class OwnPropagation(RGCNConv):
    def propagate(self, edge_index, x, **kwargs):
        return x + 1


def test_what_goes_to_the_original(device):
    conv, x, *graph = small_case(device)
    assert_matches_pyg(conv, None, *graph, uses=None)
    assert_matches_pyg(conv, torch.arange(8, device=device), *graph, uses=None)
    assert_matches_pyg(*small_case(device, aggr="softmax"), uses=None)
    assert_matches_pyg(*small_case(device, Doubling), uses=None)
    assert_matches_pyg(*small_case(device, OwnPropagation), uses=None)
    assert_matches_pyg(*small_case(device, Renamed))
    conv.register_message_forward_hook(lambda module, inputs, out: -out)
    assert_matches_pyg(conv, x, *graph, uses=None)


@pytest.mark.parametrize(("row", "name"), [(0, "edge_index's sources"), (1, "edge_index's targets"), (2, "edge_type")])
@pytest.mark.parametrize("value", [-1, 8])
def test_ids_out_of_range(device, row, name, value, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    conv, x, edge_index, edge_type = small_case(device)
    [*edge_index, edge_type][row][5] = value
    enable()
    if device.type == "cuda":
        assert conv(x, edge_index, edge_type).isnan().any()
    else:
        with pytest.raises(ValueError, match=rf"{name} must be within 0..\d, got {value}"):
            conv(x, edge_index, edge_type)


def test_a_type_for_each_edge():
    conv, x, edge_index, edge_type = small_case("cpu")
    with enable(), pytest.raises(ValueError, match=r"shapes \[2, E\] and \[E\], got \[2, 40\] and \[39\]"):
        conv(x, edge_index, edge_type[1:])


@pytest.mark.parametrize("options", [{}, {"num_blocks": 2, "aggr": "max"}], ids=str)
def test_compiles_once_for_any_graph(device, options):
    torch.compiler.reset()
    conv = small_case(device, **options)[0]
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="aot_eager" if options else "inductor")
    for nodes, edges in ((9, 40), (30, 25)):
        args = (torch.randn(nodes, 8, device=device), *random_graph(device, nodes, nodes, 3, edges))
        expected = step(conv, args)
        with enable(), torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(step(conv, args, compiled), expected, atol=1e-4, rtol=1e-4)


def test_streams_and_graphs(gpu, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    conv, x = RGCNConv(64, 64, 20).to(gpu), torch.randn(500, 64, device=gpu)
    edge_index, edge_type = random_graph(gpu, 500, 500, 20, 30_000)
    edge_index[1, ::3] = 0

    def run():
        out, inputs, parameters = step(conv, (x, edge_index, edge_type))
        return [out.detach(), *inputs, *parameters.values()]

    enable()
    promises.assert_reproducible(run, gpu)
    promises.assert_never_waits(run)
    with torch.no_grad():
        promises.assert_replays_in_graph(lambda: [conv(x, edge_index, edge_type)], lambda: edge_type.random_(20))
