import inspect
import sys

import pytest
import torch
import torch_geometric
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import HeteroDictLinear, HeteroLinear, HGTConv, RGCNConv

from tests.pyg.compare import random_graph
from tilewright.integrations.pyg import disable, enable


def methods():
    return [HeteroLinear.forward, HeteroDictLinear.forward, RGCNConv.forward, HGTConv._construct_src_node_feat]


def test_disable_restores_everything():
    layers = (HeteroLinear, HeteroDictLinear, RGCNConv, HGTConv)
    before, attributes = methods(), [dict(vars(layer)) for layer in layers]
    enable()
    enable()
    assert not set(methods()) & set(before)
    assert list(map(inspect.signature, methods())) == list(map(inspect.signature, before))
    disable()
    disable()
    assert [dict(vars(layer)) for layer in layers] == attributes


def test_blocks_nest_and_end_on_errors():
    before = methods()
    with pytest.raises(KeyError), enable():
        with enable():
            pass
        assert methods() != before
        raise KeyError
    assert methods() == before


def test_keywords_and_scripting():
    conv, linear, x = RGCNConv(4, 4, 2), HeteroLinear(4, 4, 2), torch.randn(5, 4)
    edge_index, edge_type = random_graph("cpu", 5, 5, 2, 5)
    for layer, arguments in (
        (conv, {"edge_index": edge_index, "edge_type": edge_type}),
        (linear, {"type_vec": edge_type}),
    ):
        expected = layer(x=x, **arguments)
        with enable():
            torch.testing.assert_close(layer(x=x, **arguments), expected)
            torch.testing.assert_close(torch.jit.script(layer)(x=x, **arguments), expected)


@pytest.mark.parametrize("name", ["RGCNConv", "HeteroLinear", "HeteroDictLinear", "HGTConv"])
@pytest.mark.parametrize("transform", ["grad", "jvp", "dual tensors", "grad of the parameters"])
def test_function_transforms_give_the_values_of_pyg(device, name, transform):
    x, (edge_index, edge_type) = torch.randn(5, 4, device=device), random_graph(device, 5, 5, 2, 5)
    types, edges = list("abcdefghijklmnop"), {("a", "to", "a"): edge_index}
    layer, arguments = {
        "RGCNConv": (RGCNConv(4, 4, 2), lambda x: (x, edge_index, edge_type)),
        "HeteroLinear": (HeteroLinear(4, 4, 2), lambda x: (x, edge_type)),
        "HeteroDictLinear": (HeteroDictLinear(4, 4, types), lambda x: (dict.fromkeys(types, x),)),
        "HGTConv": (HGTConv(4, 4, (["a"], list(edges)), heads=2), lambda x: ({"a": x}, edges)),
    }[name]
    parameters = dict(layer.to(device).named_parameters())

    def loss(x, parameters=parameters):
        return sum(out.sin().sum() for out in tree_leaves(torch.func.functional_call(layer, parameters, arguments(x))))

    def dual():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x))).tangent

    run = {
        "grad": lambda: torch.func.grad(loss)(x),
        "jvp": lambda: torch.func.jvp(loss, (x,), (x,)),
        "dual tensors": dual,
        "grad of the parameters": lambda: torch.func.grad(loss, 1)(x, parameters),
    }[transform]
    expected = run()
    with enable():
        torch.testing.assert_close(run(), expected)


def test_an_untested_version(monkeypatch):
    monkeypatch.setattr(torch_geometric, "__version__", "2.80.1")
    with pytest.raises(
        ImportError, match=r"2.80.1 is untested.*needs torch_geometric 2.8: pip install 'tilewright\[pyg\]'"
    ):
        enable()


def test_a_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'tilewright\[pyg\]'"):
        enable()
