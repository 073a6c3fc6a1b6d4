"""The kernels of the casts and transposes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops import fp8_blockwise, fp8_casts, fp8_scales
from .planes import as_stack, choose, float_element, plane
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, named_arguments


@dataclass(frozen=True)
class _Form:
    function: Callable[..., Any]
    mode: str
    out: str | None = "out"  # the argument that may hold the plain output; None if there is no such output
    out_t: str | None = "out_t"


_FORMS = {
    form.function.__name__: form
    for form in [
        _Form(fp8_casts.fp8_cast, "scale", out_t=None),
        _Form(fp8_casts.fp8_cast_transpose, "scale"),
        _Form(fp8_casts.fp8_cast_transpose_dbias, "sums"),
        _Form(fp8_casts.fp8_cast_transpose_dact_dbias, "activation_sums"),
        _Form(fp8_casts.fp8_multi_cast_transpose, "scale", "outs", "outs_t"),
        _Form(fp8_casts.transpose, "move", None, "out"),
        _Form(fp8_scales.fp8_amax, "scale", None, None),
        _Form(fp8_blockwise.fp8_quantize_blockwise, "blocks", out_t=None),
        _Form(fp8_blockwise.fp8_quantize_blockwise_both, "blocks"),
    ]
}
_BLOCKS = {(1, 128): "run", (128, 128): "square", (1, -1): "line"}
_MOVED_AS = {1: "uint8", 2: "bfloat16", 4: "float32"}


class CastCall:
    """The arguments of a cast, as the planner sees them. `planner` is None if there is nothing to cast."""

    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        self.form, host = _FORMS[name], host_module().fp8
        self.given = given = named_arguments(self.form.function, args, kwargs)
        self.batched = "xs" in given
        self.inputs: list[Tensor] = given["xs"] if self.batched else [next(iter(given.values()))]
        self.planner = None
        filled = [index for index, x in enumerate(self.inputs) if x.numel()][: host.batch_capacity]
        if not filled:
            return

        source, target = self.inputs[0].dtype, given.get("dtype", torch.float8_e4m3fn)
        self.math = dtype_name(source) + (f" to {dtype_name(target)}" if "dtype" in given else "")
        if self.form.mode == "move":
            element = host.Element.__members__[choose(name, "x's element size", source.itemsize, _MOVED_AS)]
        else:
            element = float_element(name, source)
        self.planner = host.Call(
            host.Mode.__members__[self.form.mode],
            element,
            choose(name, "dtype", dtype_name(target), host.Format.__members__),
            host.Block.__members__[choose(name, "block", tuple(given.get("block", (1, 128))), _BLOCKS)],
            plane(as_stack(given["x"], False) if "activation" in given else None),
            [self._operands(index) for index in filled],
            self.batched,
        )

    def candidates(self, gpu: Gpu | None = None) -> list[tuple[KernelChoice, str]]:
        """Every tile kernel that could run the call, with its source, in the order that `pinned` counts in."""
        found = self.planner.candidates(device_info(self.inputs[0], gpu)) if self.planner else []
        return [(KernelChoice(math=self.math, **fields), source) for fields, source in found]

    def _operands(self, index: int) -> Any:
        x = as_stack(self.inputs[index], self.form.mode == "blocks")

        def output(name: str | None, like: Tensor) -> Any:
            if name is None:
                return plane(None)
            if (passed := self.given.get(name)) is not None:
                return plane(as_stack(passed[index] if self.batched else passed, False))
            return plane(like.new_empty(like.shape, dtype=x.dtype if self.form.mode == "move" else torch.uint8))

        return host_module().fp8.Operands(*x.shape, plane(x), output(self.form.out, x), output(self.form.out_t, x.mT))


@contextmanager
def pinned(candidate: int) -> Iterator[None]:
    """Makes this thread's casts run one of their candidates, for tests and benchmarks."""
    torch.ops.tilewright._fp8_pin_candidate(candidate)
    try:
        yield
    finally:
        torch.ops.tilewright._fp8_pin_candidate(-1)


def _explain_cast(name: str, gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    call = CastCall(name, *args, **kwargs)
    if call.planner is None:
        return Explanation(forward=KernelChoice("none"))
    if (device := device_info(call.inputs[0], gpu)) is None:
        return Explanation(forward=KernelChoice("cpu"))
    explanation = Explanation(forward=KernelChoice(math=call.math, **call.planner.plan(device)))
    if explanation["forward"].name == "nvrtc":
        explanation["without NVRTC"] = KernelChoice(math=call.math, **call.planner.plan(device, built_in_only=True))
    return explanation


EXPLAINERS: dict[str, Callable[..., Explanation]] = {name: partial(_explain_cast, name) for name in _FORMS}
