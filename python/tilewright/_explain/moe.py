"""The kernels of the mixture-of-experts operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops.library import tf32_allowed
from ..ops.moe import moe_experts
from ..ops.moe_fp8 import segment_matmul_fp8
from .gemm import Planner
from .plans import Explanation, Gpu, KernelChoice, device_info, host_module, named_arguments, stand_in_address


def _step(name: str, results: int, device: Any) -> KernelChoice:
    return KernelChoice("none" if results == 0 else name if device else "cpu")


def _sort(top_k_index: Tensor, num_experts: int, device: Any) -> KernelChoice:
    if not device:
        return KernelChoice("cpu")
    span, blocks, workspace_bytes = host_module().moe.plan_sort(top_k_index.numel(), num_experts)
    return KernelChoice("counting_sort", "int32", (1, span), blocks, workspace_bytes)


def _explain_dispatch(gpu: Gpu | None, hidden: Tensor, top_k_index: Tensor, num_experts: int) -> Explanation:
    device = device_info(hidden, gpu)
    gather = _step("gather", top_k_index.numel() * hidden.shape[-1], device)
    return Explanation(sort=_sort(top_k_index, num_experts, device), rows=gather)


def _explain_combine(gpu: Gpu | None, rows: Tensor, positions: Tensor, weights: Tensor | None = None) -> Explanation:
    return Explanation(forward=_step("combine", len(positions) * rows.shape[-1], device_info(rows, gpu)))


def _explain_gather_sum(
    gpu: Gpu | None, values: Tensor, index: Tensor, ptr: Tensor, weights: Tensor | None = None
) -> Explanation:
    return Explanation(forward=_step("gather_sum", (len(ptr) - 1) * values.shape[-1], device_info(values, gpu)))


def _explain_experts(gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    given = named_arguments(moe_experts, args, kwargs)
    hidden, index, gate_up, down = (given[name] for name in ("hidden", "top_k_index", "gate_up", "down"))
    planner = Planner("moe_experts", hidden, gpu)
    if not planner.device or index.numel() * down.numel() == 0:
        return Explanation(forward=_step("none", hidden.numel(), planner.device))
    view = planner.matrix
    tf32 = tf32_allowed() if given["allow_tf32"] is None else given["allow_tf32"]
    plain_hidden = torch.empty(hidden.shape, dtype=hidden.dtype, device="meta")  # other layouts are copied
    weights = (view(gate_up), gate_up.stride(0), view(down), down.stride(0))
    plans = planner.host.moe.plan_layer(index.numel(), len(down), view(plain_hidden), *weights, tf32, planner.device)
    products = {step: KernelChoice(**plan) for step, plan in plans.items()}
    return Explanation(sort=_sort(index, len(down), planner.device), **products)


def _explain_fp8(gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    given = named_arguments(segment_matmul_fp8, args, kwargs)
    inputs, other = given["inputs"], given["other"]
    if inputs.dim() != 2 or other.dim() != 3:
        shapes = f"{list(inputs.shape)} and {list(other.shape)}"
        raise ValueError(f"segment_matmul_fp8: inputs must be 2-D and other 3-D, got shapes {shapes}")
    planner = Planner("segment_matmul_fp8", inputs, gpu)
    groups, k, n = other.shape
    planes = [(stand_in_address(tensor), *tensor.stride()[-2:], tensor.stride(0)) for tensor in (inputs, other)]
    fnuz = inputs.dtype == torch.float8_e4m3fnuz
    choice = planner.choose(len(inputs) * n, planner.host.moe.plan_fp8, groups, len(inputs), k, n, fnuz, *planes)
    return Explanation(forward=replace(choice, math="fp8") if choice.name == "warp_specialised_sm90" else choice)


EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    "moe_dispatch": _explain_dispatch,
    "moe_combine": _explain_combine,
    "gather_sum": _explain_gather_sum,
    "moe_experts": _explain_experts,
    "segment_matmul_fp8": _explain_fp8,
}
