"""A weight that FSDP2 gathers in FP8, with one scale for all its shards."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.fp8_blockwise import fp8_dequantize
from ...ops.fp8_casts import fp8_cast
from ...ops.fp8_scales import fp8_amax
from ...ops.torch_private import local_tensor, make_wrapper_subclass, pin_memory, to_copy, tree_map_only

_CODES = torch.float8_e4m3fn
_aten = torch.ops.aten
# With these, FSDP2, DTensor and `Module.to` make a parameter's shards. Whatever else is computed from one is plain.
_KEEPING = {
    pin_memory,
    to_copy,
    _aten.alias,
    _aten.as_strided,
    _aten.clone,
    _aten.constant_pad_nd,
    _aten.detach,
    _aten.empty_like,
    _aten.new_zeros,
    _aten.slice,
    _aten.split,
    _aten.split_with_sizes,
    _aten.view,
}


class GatheredInFloat8(Tensor):
    """The gathered weight is what the codes stand for. A layer's cast of it finds the same codes again."""

    wrapped: Tensor

    def __new__(cls, values: Tensor) -> "GatheredInFloat8":
        wrapper = make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        wrapper.wrapped = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.wrapped, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return tree_map_only(Tensor, cls, result) if op.overloadpacket in _KEEPING else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wrapped"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], *_: Any) -> "GatheredInFloat8":
        return cls(inner["wrapped"])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"GatheredInFloat8({self.wrapped})"

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Tensor]:
        amax = fp8_amax(self.wrapped)
        dist.all_reduce(amax, dist.ReduceOp.MAX, mesh.get_group())
        scale = torch.finfo(_CODES).max / amax.clamp(min=2.0**-100)  # an infinity makes all the weight NaN
        rows = max(len(self.wrapped), -(-size[0] // mesh.size()))  # FSDP2 pads short shards
        codes = self.wrapped.new_zeros(rows, self.shape[1], dtype=torch.uint8)
        fp8_cast(self.wrapped, scale, _CODES, out=codes[: len(self.wrapped)].view(_CODES))
        return (codes,), 1 / scale

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], scale_inv: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        values = fp8_dequantize(gathered[0].view(_CODES), scale_inv, dtype)
        if out is None:
            return values, (values,)
        target = local_tensor(out).data  # a new version would fail the backward pass
        target.view(-1).copy_(values.view(-1)[: target.numel()])
        return None


def plain(weight: Tensor) -> Tensor:
    """An alias of a weight, or of a DTensor, that is not gathered so."""
    if isinstance(weight, GatheredInFloat8):
        return weight.wrapped
    sharded: Any = weight
    if not isinstance(local := local_tensor(weight), GatheredInFloat8):
        return weight
    return type(sharded).from_local(
        local.wrapped,
        sharded.device_mesh,
        sharded.placements,
        shape=weight.shape,
        stride=weight.stride(),
    )


def set_gathering(weight: torch.nn.Parameter, in_float8: bool) -> None:
    """The parameter stays the same object."""
    if isinstance(weight, GatheredInFloat8) != in_float8:
        values = GatheredInFloat8(weight.detach()) if in_float8 else plain(weight)
        torch.utils.swap_tensors(weight, torch.nn.Parameter(values, weight.requires_grad))
