"""HeteroLinear and HeteroDictLinear."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.index import Index
from torch_geometric.nn import Linear

from ...nn.hetero_linear import hetero_linear
from ...ops.gemm_lists import grouped_matmul
from ...ops.torch_private import has_hooks
from ...ops.transforms import in_function_transform

# With fewer, the host spends longer on a grouped call than on the separate ones.
_FEWEST_GROUPED = 16


def is_features(x: Any) -> bool:
    """Whether the operators take it. It may be anything that PyG's layers do, or a tracer's stand-in."""
    if in_function_transform():
        return False
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided and (x.is_cuda or x.is_cpu)


def hetero_forward(layer: Any, x: Tensor, type_vec: Tensor) -> Tensor | None:
    if not is_features(x):
        return None
    types = type_vec.as_tensor() if isinstance(type_vec, Index) else type_vec
    return hetero_linear(x, types, layer.weight, layer.bias, layer.is_sorted).to(x.dtype)


def _is_plain(linear: Any) -> bool:
    """Whether calling it is a GEMM and no more. A lazy layer has a hook."""
    return type(linear) is Linear and not has_hooks(linear)


def dict_forward(layer: Any, x_dict: dict[str, Tensor]) -> dict[str, Tensor] | None:
    keys = [key for key in layer.lins if key in x_dict]
    if len(keys) < _FEWEST_GROUPED:
        return None
    inputs, linears = [x_dict[key] for key in keys], [layer.lins[key] for key in keys]
    if not all(is_features(x) and _is_plain(linear) for x, linear in zip(inputs, linears, strict=True)):
        return None
    if len({(x.dtype, x.device, linear.bias is None) for x, linear in zip(inputs, linears, strict=True)}) > 1:
        return None
    outputs = grouped_matmul(
        [x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1]) for x in inputs],
        [linear.weight.T for linear in linears],
        None if linears[0].bias is None else [linear.bias for linear in linears],
    )
    return {
        key: out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])
        for key, x, out in zip(keys, inputs, outputs, strict=True)
    }
