import inspect
import sys

import pytest
import torch
import torch_geometric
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
