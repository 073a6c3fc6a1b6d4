"""PyTorch Geometric's layers, with enable() and without."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._timing import median_microseconds
from tilewright.integrations.pyg import enable

from . import harness
from .harness import Case, Row

WIDTH = 128


def training_case(model: torch.nn.Module, forward: Callable[[], Tensor], shape: str) -> Case:
    # With a rate of 0 the step does all its work, and both contenders see the same parameters.
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        out = forward()
        out.square().mean().backward()
        optimizer.step()
        return [out.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]

    def enabled_step() -> list[Tensor]:
        with enable():
            return step()

    return Case(enabled_step, {"PyG": step}, "fp32", 0, 0, shape)


def read_edges(path: Path) -> Tensor:
    """Sources, relations and targets, with each triple's inverse as a relation of its own."""
    names = np.loadtxt(path, dtype=str, delimiter="\t", comments=None, encoding="utf-8-sig", ndmin=2).T
    (heads, tails), relations = (
        np.unique(part, return_inverse=True)[1].reshape(part.shape) for part in (names[::2], names[1])
    )
    return torch.tensor(np.hstack([[heads, relations, tails], [tails, relations + relations.max() + 1, heads]]))


def random_edges(nodes: int, relations: int, edges: int) -> Tensor:
    return torch.stack([torch.randint(count, (edges,)) for count in (nodes, relations, nodes)])


def rgcn_case(make_edges: Callable[[], Tensor], device: torch.device, **options: Any) -> Case:
    from torch_geometric.nn import RGCNConv  # only this family needs it

    edges = make_edges().to(device)
    edge_index, edge_type = edges[::2].contiguous(), edges[1]
    nodes, relations = int(edge_index.max()) + 1, int(edge_type.max()) + 1
    first, second = (RGCNConv(WIDTH, WIDTH, relations, **options) for _ in range(2))
    entities = torch.nn.Embedding(nodes, WIDTH)
    model = torch.nn.ModuleList([entities, first, second]).to(device)

    def forward() -> Tensor:
        return second(first(entities.weight, edge_index, edge_type).tanh(), edge_index, edge_type)

    shape = f"{nodes} nodes, {relations} relations, {len(edge_type)} edges"
    return training_case(model, forward, shape + "".join(f", {name}={value}" for name, value in options.items()))


def hetero_linear_case(rows: int, types: int, is_sorted: bool, device: torch.device) -> Case:
    from torch_geometric.nn import HeteroLinear

    layer = HeteroLinear(WIDTH, WIDTH, types, is_sorted).to(device)
    x, type_vec = (
        torch.randn(rows, WIDTH, device=device, requires_grad=True),
        torch.randint(types, (rows,), device=device),
    )
    type_vec = type_vec.sort().values if is_sorted else type_vec
    return training_case(layer, partial(layer, x, type_vec), f"{rows} rows, {types} types{', sorted' * is_sorted}")


def dict_linear_case(rows: int, types: int, device: torch.device) -> Case:
    from torch_geometric.nn import HeteroDictLinear

    x = {f"type{index}": torch.randn(rows, WIDTH, device=device, requires_grad=True) for index in range(types)}
    layer = HeteroDictLinear(WIDTH, WIDTH, list(x)).to(device)
    return training_case(layer, lambda: torch.cat(list(layer(x).values())), f"{types} types of {rows} rows")


def hgt_case(node_types: int, nodes: int, edge_types: int, edges: int, device: torch.device) -> Case:
    from torch_geometric.nn import HGTConv

    x = {f"type{index}": torch.randn(nodes, WIDTH, device=device, requires_grad=True) for index in range(node_types)}
    edge_index = {
        (f"type{index % node_types}", f"to{index}", f"type{index // 2 % node_types}"): torch.randint(
            nodes, (2, edges)
        ).to(device)
        for index in range(edge_types)
    }
    layer = HGTConv(WIDTH, WIDTH, (list(x), list(edge_index)), heads=4).to(device)
    shape = f"{node_types} types of {nodes} nodes, {edge_types} of {edges} edges, 4 heads"
    return training_case(layer, lambda: torch.cat(list(layer(x, edge_index).values())), shape)


def measure(name: str, case: Case, device: torch.device, rounds: int, rest: bool) -> Row:
    harness.check(name, case)
    times = median_microseconds({"ours": case.ours, **case.peers}, device, rounds, rest)
    row: Row = {
        "case": name,
        "shape": case.shape,
        "us": round(times["ours"], 1),
        "peers": {"PyG": round(times["PyG"], 1)},
    }
    if device.type == "cuda":
        row["peak_bytes"], row["peer_peak_bytes"] = map(harness.peak_extra_bytes, (case.ours, case.peers["PyG"]))
    return row


def cases(device: torch.device, triples: Path | None = None) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Names, each with a function that makes its tensors."""
    on_gpu = device.type == "cuda"
    if triples:
        graph = partial(rgcn_case, partial(read_edges, triples), device)
        yield "pyg/rgcn/triples", graph
        yield "pyg/rgcn/triples-bases", partial(graph, num_bases=30)
        yield "pyg/rgcn/triples-blocks", partial(graph, num_blocks=8)
    yield "pyg/rgcn/small", partial(rgcn_case, partial(random_edges, 2000, 4, 10_000), device)
    yield "pyg/hetero-linear/200", partial(hetero_linear_case, 100_000 if on_gpu else 5000, 200, False, device)
    yield "pyg/hgt/small", partial(hgt_case, 2, 1000, 2, 5000, device)
    if on_gpu:
        yield "pyg/rgcn/dense", partial(rgcn_case, partial(random_edges, 100_000, 8, 5_000_000), device)
        yield "pyg/hetero-linear/200-sorted", partial(hetero_linear_case, 100_000, 200, True, device)
        yield "pyg/hetero-linear/4", partial(hetero_linear_case, 100_000, 4, False, device)
        yield "pyg/hgt/medium", partial(hgt_case, 4, 20_000, 8, 100_000, device)
        yield "pyg/hgt/many-types", partial(hgt_case, 16, 2000, 48, 10_000, device)
        for types in (8, 16, 64):
            yield f"pyg/dict-linear/{types}", partial(dict_linear_case, 2000, types, device)
