"""The kernels of the Hadamard transform, the norm and SwiGLU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..ops import hadamard
from .planes import as_stack, float_element, plane
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, named_arguments

_SOURCES: dict[Callable[..., Any], str] = {
    hadamard.hadamard: "plain",
    hadamard.rms_norm: "norm",
    hadamard.rms_norm_hadamard: "norm",
    hadamard.add_rms_norm_hadamard: "add_norm",
    hadamard.swiglu: "swiglu",
    hadamard.swiglu_hadamard: "swiglu",
}


def _explain(function: Callable[..., Any], gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    given, name, host = named_arguments(function, args, kwargs), function.__name__, host_module()
    source: Tensor = next(iter(given.values()))
    if source.numel() == 0:
        return Explanation(forward=KernelChoice("none"))
    if (device := device_info(source, gpu)) is None:
        return Explanation(forward=KernelChoice("cpu"))

    def plane_of(tensor: Tensor | None) -> Any:
        return plane(None if tensor is None else as_stack(tensor, layered=False))

    _, rows, cols = as_stack(source, layered=False).shape
    weight, signs, block = given.get("weight"), given.get("signs"), given.get("block", 1)
    if "block" in given and (block not in hadamard.BLOCKS or cols % block):
        raise ValueError(f"{name}: block must be a power of two from 32 to 8192 that divides {cols}, got {block}")
    plan = host.hadamard.plan_transform(
        host.hadamard.Source.__members__[_SOURCES[function]],
        float_element(name, source.dtype),
        rows,
        cols,
        plane_of(source),
        plane_of(given.get("residual", given.get("up"))),
        plane_of(weight),
        float_element(name, (source if weight is None else weight).dtype),
        block,
        plane_of(signs),
        0 if signs is None else signs.itemsize,
        device,
    )
    return Explanation(forward=KernelChoice(math=dtype_name(source.dtype), **plan))


EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    function.__name__: partial(_explain, function) for function in _SOURCES
}
