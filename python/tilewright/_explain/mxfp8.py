"""The kernels of the MXFP8 casts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..ops import mxfp8, mxfp8_fused
from .planes import as_stack, choose, float_element, plane
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, named_arguments

_MODES: dict[Callable[..., Any], str] = {
    mxfp8.mxfp8_quantize: "plain",
    mxfp8.mxfp8_quantize_both: "plain",
    mxfp8.mxfp8_dequantize: "dequantize",
    mxfp8_fused.mxfp8_quantize_dbias: "sums",
    mxfp8_fused.mxfp8_quantize_both_dbias: "sums",
    mxfp8_fused.mxfp8_quantize_gated: "gated",
    mxfp8_fused.mxfp8_quantize_both_gated: "gated",
    mxfp8_fused.mxfp8_quantize_gated_backward: "gated_backward",
    mxfp8_fused.mxfp8_quantize_both_gated_backward: "gated_backward",
}


def _explain(function: Callable[..., Any], gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    given = named_arguments(function, args, kwargs)
    name, mode, host = function.__name__, _MODES[function], host_module()
    source: Tensor = given.get("x", next(iter(given.values())))
    along_cols = choose(name, "dim", given.get("dim", -1), {-1: False, -2: True})
    if source.numel() == 0:
        return Explanation(forward=KernelChoice("none"))
    if (device := device_info(source, gpu)) is None:
        return Explanation(forward=KernelChoice("cpu"))

    both, swizzle = "both" in name, given["swizzle"]
    layered = source.dim() > 1 and (mode != "sums" or both or swizzle)
    x = as_stack(source, layered)
    if mode == "dequantize":
        scales = as_stack(given["scales"], layered)
        plan = host.mxfp8.plan_dequantize(x.shape, plane(x), plane(scales), along_cols, swizzle)
    else:
        element = float_element(name, x.dtype)
        half = x.shape[-1] // 2
        up = x[..., half:] if "gated" in mode else None
        grad = as_stack(given["grad"], layered) if mode == "gated_backward" else None
        extents = (*x.shape[:2], half if mode == "gated" else x.shape[2])
        planes = map(plane, (x, up, grad))
        plan = host.mxfp8.plan_quantize(
            host.mxfp8.Mode.__members__[mode], element, extents, *planes, along_cols, both, swizzle, device
        )
    return Explanation(forward=KernelChoice(math=f"{dtype_name(x.dtype)} to {dtype_name(given['dtype'])}", **plan))


EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    function.__name__: partial(_explain, function) for function in _MODES
}
