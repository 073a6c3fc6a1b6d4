"""The kernels of the grouped GEMMs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops.gemm import is_transposed, segment_matmul
from ..ops.gemm_lists import grouped_matmul
from ..ops.library import tf32_allowed
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, stand_in_address


class Planner:
    """Turns tensors into the planner's views, and its answers into KernelChoices."""

    def __init__(self, op: str, model: Tensor, gpu: Gpu | None) -> None:
        self.op = op
        self.host = host_module()
        self.device = device_info(model, gpu)

    def matrix(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return self.host.Matrix()
        if tensor.dim() < 2:
            raise ValueError(f"{self.op}: expected a matrix, got shape {list(tensor.shape)}")
        dtype = self.host.DType.__members__.get(dtype_name(tensor.dtype))
        if dtype is None:
            raise TypeError(f"{self.op}: tensors must be bfloat16, float16, float32 or float64, got {tensor.dtype}")
        return self.host.Matrix(stand_in_address(tensor), dtype, *tensor.shape[-2:], *tensor.stride()[-2:])

    def choose(self, output_elements: int, plan: Callable[..., dict[str, Any]], *args: Any) -> KernelChoice:
        if output_elements == 0:
            return KernelChoice("none")
        return KernelChoice(**plan(*args, self.device)) if self.device else KernelChoice("cpu")


def _explain_segment(
    gpu: Gpu | None,
    inputs: Tensor,
    ptr: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    allow_tf32: bool | None = None,
) -> Explanation:
    planner = Planner("segment_matmul", inputs, gpu)
    gemm, view = planner.host.gemm, planner.matrix
    tf32 = tf32_allowed() if allow_tf32 is None else allow_tf32
    grad = segment_matmul(inputs.detach().to("meta"), ptr.to("meta"), other.detach().to("meta"))
    groups = other.shape[0]

    def product(rows: Tensor, weights: Tensor, added: Tensor | None) -> KernelChoice:
        args = (groups, view(rows), view(weights), weights.stride(0), view(added), tf32)
        return planner.choose(rows.shape[0] * weights.shape[2], gemm.plan_gemm, *args)

    left, right = (grad, inputs) if is_transposed(other) else (inputs, grad)
    explanation = Explanation(forward=product(inputs, other, bias))
    explanation["input gradient"] = product(grad, other.mT, None)
    explanation["weight gradient"] = planner.choose(
        other.numel(), gemm.plan_wgrad, groups, view(left), view(right), tf32
    )
    fused_args = (groups, view(grad), view(inputs), view(other), other.stride(0), tf32, planner.device)
    if planner.device and (fused := gemm.plan_fused(*fused_args)):
        explanation["both gradients"] = KernelChoice(**fused)
    if bias is not None:
        explanation["bias gradient"] = planner.choose(bias.numel(), gemm.plan_sum, groups, view(grad))
    return explanation


def _explain_grouped(
    gpu: Gpu | None,
    inputs: list[Tensor],
    others: list[Tensor],
    biases: list[Tensor] | None = None,
    allow_tf32: bool | None = None,
) -> Explanation:
    if not inputs:
        return Explanation(forward=KernelChoice("none"))
    planner = Planner("grouped_matmul", inputs[0], gpu)
    outputs = grouped_matmul([a.detach().to("meta") for a in inputs], [b.detach().to("meta") for b in others])
    pairs = [(planner.matrix(a), planner.matrix(b)) for a, b in zip(inputs, others, strict=True)]
    tf32 = tf32_allowed() if allow_tf32 is None else allow_tf32
    elements = sum(out.numel() for out in outputs)
    return Explanation(forward=planner.choose(elements, planner.host.gemm.plan_grouped, pairs, tf32))


EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    "segment_matmul": _explain_segment,
    "grouped_matmul": _explain_grouped,
}
