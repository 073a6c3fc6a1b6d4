"""RGCNConv: aggregates what each node receives by each relation, transforms that, and sums it for each node."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric import EdgeIndex
from torch_geometric.index import Index
from torch_geometric.nn import RGCNConv, aggr
from torch_geometric.utils import scatter

from ...nn.hetero_linear import can_read, check_ids
from ...ops.gather_sum import gather_sum
from ...ops.gemm import segment_matmul
from ...ops.offsets import guarded, offsets_of
from ._linear import is_features

# Those that make zeros of no messages, so that an empty inbox can be left out.
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_STEPS = ("message", "aggregate", "message_and_aggregate", "update")
_HOOKS = [f"_{step}_forward_{kind}" for step in ("propagate", *_STEPS[:3]) for kind in ("pre_hooks", "hooks")]


def _passes_plain_messages(conv: Any) -> bool:
    """Whether nothing has changed or watches the steps of `propagate`, which is not called."""
    layer = type(conv)
    # PyG gives each class a generated `propagate`, in a module named so.
    generated = layer.propagate is RGCNConv.propagate or layer.propagate.__module__.endswith("_propagate")
    return (
        generated
        and all(getattr(layer, step) is getattr(RGCNConv, step) for step in _STEPS)
        and not any(len(getattr(conv, hooks)) for hooks in _HOOKS)
        and not conv.explain
        and type(conv.aggr_module) in _REDUCTIONS
    )


class _Inboxes:
    """The pairs of a relation and a node that has edges of it, sorted so. Empty ones fill up to a known count."""

    def __init__(self, sources: Tensor, targets: Tensor, relations: Tensor, nodes: int, relation_count: int) -> None:
        check_ids("edge_type", relations, relation_count)
        check_ids("edge_index's targets", targets, nodes)
        pairs = relation_count * nodes
        keys = (relations * nodes + targets).where((targets >= 0) & (targets < nodes), -1)
        keys, order = keys.sort(stable=True)
        self.sources = sources[order]
        self.of_edge = (keys != pad(keys, (1, 0), value=-1)[:-1]).cumsum(0) - 1
        # Counting them would wait for a GPU.
        self.count = int(self.of_edge[-1]) + 1 if can_read(keys) and len(keys) else torch.sym_min(keys.shape[0], pairs)
        self.edge_ptr = offsets_of(self.of_edge, self.count)

        first_keys = torch.arange(relation_count + 1, device=keys.device) * nodes
        own_keys = torch.cat([keys, first_keys[-1:]])[self.edge_ptr[:-1]]
        self.valid = ((keys >= 0) & (keys < pairs)).all()
        self.relation_ptr = torch.searchsorted(own_keys, first_keys)
        owners, self.by_node = (own_keys % nodes).where(own_keys < pairs, -1).sort(stable=True)
        self.node_ptr = offsets_of(owners, nodes)

    def aggregate(self, x: Tensor, reduction: str) -> Tensor:
        if reduction == "sum":
            return gather_sum(x, self.sources, self.edge_ptr)
        of_edge = self.of_edge.clamp(0, self.count - 1)  # changes only the edges that `valid` reports
        if reduction == "mean":
            sizes = self.edge_ptr.diff().to(torch.promote_types(x.dtype, torch.float32))
            return gather_sum(x, self.sources, self.edge_ptr, sizes.reciprocal()[of_edge])
        messages = gather_sum(x, self.sources, torch.arange(of_edge.shape[0] + 1, device=x.device))
        return scatter(messages, of_edge, dim_size=self.count, reduce=reduction)


def _block_product(rows: Tensor, ptr: Tensor, weight: Tensor) -> Tensor:
    """One GEMM, with a group for each block of each relation."""
    count, (_, blocks, k, width) = rows.shape[0], weight.shape
    by_block = rows.view(count, blocks, k).transpose(0, 1).flatten(0, 1)
    # The empty inboxes join the last relation.
    starts = ptr[:-1] + torch.arange(blocks, device=ptr.device)[:, None] * count
    block_ptr = torch.cat([starts.flatten(), starts.new_full((1,), blocks * count)])
    out = segment_matmul(by_block, block_ptr, weight.transpose(0, 1).flatten(0, 1))
    return out.view(blocks, count, width).transpose(0, 1).flatten(1)


def _transform(conv: Any, rows: Tensor, ptr: Tensor) -> Tensor:
    weight = conv.weight
    if conv.num_blocks is not None:
        return _block_product(rows, ptr, weight)
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    return segment_matmul(rows, ptr, weight)


def _plain(ids: Tensor) -> Tensor:
    return (ids.as_tensor() if isinstance(ids, EdgeIndex | Index) else ids).long()


def forward(conv: Any, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor | None:
    x_source, x_target = x if isinstance(x, tuple) else (x, x)
    if not (is_features(x_source) and is_features(x_target) and x_source.dim() == x_target.dim() == 2):
        return None
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided or edge_index.is_floating_point():
        return None
    if edge_type is None or x_target.shape[0] == 0 or not _passes_plain_messages(conv):
        return None
    if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_type.shape != edge_index.shape[1:]:
        shapes = f"{list(edge_index.shape)} and {list(edge_type.shape)}"
        raise ValueError(f"edge_index and edge_type must have shapes [2, E] and [E], got {shapes}")
    if conv.flow == "target_to_source" and isinstance(x, tuple):
        return None  # PyG then swaps the two sizes, but not the features
    sources, targets = _plain(edge_index) if conv.flow == "source_to_target" else _plain(edge_index).flip(0)
    check_ids("edge_index's sources", sources, x_source.shape[0])

    inboxes = _Inboxes(sources, targets, _plain(edge_type).to(targets.device), x_target.shape[0], conv.num_relations)
    received = inboxes.aggregate(x_source, _REDUCTIONS[type(conv.aggr_module)])
    messages = _transform(conv, received, inboxes.relation_ptr)
    out = gather_sum(messages, inboxes.by_node, guarded(inboxes.node_ptr, inboxes.valid))
    out = out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))  # PyG adds to zeros of that dtype
    if conv.root is not None:
        out = out + x_target @ conv.root
    return out if conv.bias is None else out + conv.bias
