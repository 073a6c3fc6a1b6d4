"""HGTConv's keys and values. Its GEMMs are those of HeteroLinear and HeteroDictLinear."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

EdgeType = tuple[str, str, str]


def source_features(
    conv: Any, k_dict: dict[str, Tensor], v_dict: dict[str, Tensor], edge_index_dict: dict[EdgeType, Any]
) -> tuple[Tensor, Tensor, dict[EdgeType, int]]:
    """PyG builds a type for every node and head on the CPU, and takes the order of `edge_index_dict` for sorted."""
    numbers = sorted(conv.edge_types_map[edge_type] for edge_type in edge_index_dict)
    edge_types = [conv.edge_types[number] for number in numbers]
    sizes = [k_dict[source].shape[0] for source, _, _ in edge_types]
    device = k_dict[edge_types[0][0]].device
    of_node = torch.cat(
        [torch.full((size,), number, device=device) for size, number in zip(sizes, numbers, strict=True)]
    )
    of_head = torch.arange(conv.heads, device=device) * len(conv.edge_types)
    types = (of_head[:, None] + of_node).flatten()

    def transformed(layer: Any, features: dict[str, Tensor]) -> Tensor:
        by_head = torch.cat([features[source].transpose(0, 1) for source, _, _ in edge_types], dim=1)
        return layer(by_head.flatten(0, 1), types).view(by_head.shape).transpose(0, 1)

    offsets = dict(zip(edge_types, accumulate([0, *sizes[:-1]]), strict=True))
    return transformed(conv.k_rel, k_dict), transformed(conv.v_rel, v_dict), offsets
