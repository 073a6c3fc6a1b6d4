"""A layer with enable() against the same layer without."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.helpers.operators import Operators
from tilewright.integrations.pyg import enable


def step(layer, args, forward=None):
    """The output, and the gradients of the inputs and the parameters."""

    def as_leaf(tensor):
        return tensor.detach().requires_grad_() if tensor.is_floating_point() and not tensor.is_sparse else tensor

    torch.manual_seed(1)  # for lazy layers
    args = tree_map_only(torch.Tensor, as_leaf, args)
    layer.zero_grad()
    out = (layer if forward is None else forward)(*args)
    sum(leaf.sin().sum() for leaf in tree_leaves(out)).backward()
    inputs = [leaf.grad for leaf in tree_leaves(args) if leaf is not None and leaf.requires_grad]
    return out, inputs, {name: parameter.grad for name, parameter in layer.named_parameters()}


def assert_matches_pyg(layer, *args, uses="segment_matmul", tolerance=2e-4, twin=None):
    """`uses` is an operator that must run, or None if none may."""
    expected = step(twin or copy.deepcopy(layer), args)
    with enable(), Operators() as operators:
        actual = step(layer, args)
    assert uses in operators.names if uses else not operators.names
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    if isinstance(expected[0], dict):
        assert list(actual[0]) == list(expected[0])


def random_graph(device, sources, targets, relations, edges):
    ids = [torch.randint(count, (edges,), device=device) for count in (sources, targets, relations)]
    return torch.stack(ids[:2]), ids[2]


def random_hetero_graph(device, sizes, width, edge_types):
    x = {name: torch.randn(size, width, device=device) for name, size in sizes.items()}
    edges = {key: random_graph(device, sizes[key[0]], sizes[key[2]], 1, 30)[0] for key in edge_types}
    return x, edges
