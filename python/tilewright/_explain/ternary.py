"""The kernels of pq2_linear."""

from collections.abc import Callable

from torch import Tensor

from ..ops.ternary import GROUP_BYTES
from .planes import as_stack, choose, float_element, plane
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, stand_in_address


def _explain_linear(
    gpu: Gpu | None, x: Tensor, packed: Tensor, bias: Tensor | None = None, group: int = 128
) -> Explanation:
    group_bytes = choose("pq2_linear", "group", group, GROUP_BYTES)
    if x.dim() == 0 or packed.dim() != 2 or packed.shape[1] * group != x.shape[-1] * group_bytes:
        raise ValueError(
            f"pq2_linear: x and packed must be [..., K] and [N, K / {group} * {group_bytes}], "
            f"got {list(x.shape)} and {list(packed.shape)}"
        )
    (rows, width), cols, passes = packed.shape, x.shape[-1], ["forward", "input gradient"]
    if x.numel() == 0 or rows == 0:
        return Explanation(dict.fromkeys(passes, KernelChoice("none")))
    if (device := device_info(x, gpu)) is None:
        return Explanation(dict.fromkeys(passes, KernelChoice("cpu")))

    in_place = (
        packed.stride(1) == 1 and packed.stride(0) >= width and (stand_in_address(packed) | packed.stride(0)) % 2 == 0
    )
    weights = plane(as_stack(packed if in_place else packed.new_empty(packed.shape, device="meta"), layered=False))
    planner, element, tokens = host_module().ternary, float_element("pq2_linear", x.dtype), x.numel() // cols
    plans = [
        planner.plan_linear(element, tokens, weights, rows, cols, group, device),
        planner.plan_slabs(element, tokens, cols, rows),
    ]
    return Explanation(
        {name: KernelChoice(math=dtype_name(x.dtype), **plan) for name, plan in zip(passes, plans, strict=True)}
    )


EXPLAINERS: dict[str, Callable[..., Explanation]] = {"pq2_linear": _explain_linear}
