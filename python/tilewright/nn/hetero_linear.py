"""A linear layer with its own weights for each type of row."""

import torch
from torch import Tensor
from torch.types import Device

from ..ops.gather_sum import gather_sum
from ..ops.gemm import segment_matmul
from ..ops.moe_routing import MAX_EXPERTS, moe_combine, moe_dispatch
from ..ops.offsets import guarded, offsets_of
from ..ops.torch_private import is_transforming


def _is_transformed() -> bool:
    return False if torch.jit.is_scripting() else is_transforming()


def _can_dispatch(num_types: int, most: int = MAX_EXPERTS) -> bool:
    """The limit is an argument since TorchScript reads no global number."""
    return num_types <= most and not _is_transformed()


def can_read(tensor: Tensor) -> bool:
    """Whether its values cost neither a wait nor a break in a traced graph, and vmap does not hide them."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not _is_transformed()


def check_ids(name: str, ids: Tensor, count: int) -> None:
    if can_read(ids):
        bad = ids[(ids < 0) | (ids >= count)]
        if len(bad):
            raise ValueError(f"{name} must be within 0..{count - 1}, got {int(bad[0])}")


def _sorted_offsets(types: Tensor, num_types: int) -> Tensor:
    ptr, rising = offsets_of(types.contiguous(), num_types), (types[1:] >= types[:-1]).all()
    if can_read(types) and not rising:
        place = int((types[1:] < types[:-1]).nonzero()[0])
        before, after = int(types[place]), int(types[place + 1])
        raise ValueError(f"type_vec must be sorted, as is_sorted=True, got {after} after {before} at {place + 1}")
    return guarded(ptr, rising & (ptr[-1] - ptr[0] == types.shape[0]))


def hetero_linear(x: Tensor, type_vec: Tensor, weight: Tensor, bias: Tensor | None, is_sorted: bool) -> Tensor:
    num_types, in_channels, _ = weight.shape
    if x.dim() != 2 or x.shape[1] != in_channels:
        raise ValueError(f"x must have shape [N, {in_channels}], got {list(x.shape)}")
    rows = x.shape[0]
    if type_vec.dim() != 1 or type_vec.shape[0] != rows:
        raise ValueError(f"type_vec must have shape [{rows}], a type for each row of x, got {list(type_vec.shape)}")
    if type_vec.is_floating_point() or type_vec.is_complex():
        raise TypeError(f"type_vec must hold integers, got another dtype, {type_vec.dtype}")
    types = type_vec.long()
    check_ids("type_vec", types, num_types)
    if is_sorted:
        return segment_matmul(x, _sorted_offsets(types, num_types), weight, bias)
    types = types.to(x.device)
    if _can_dispatch(num_types):
        in_order, ptr, positions = moe_dispatch(x, types[:, None], num_types)
        return moe_combine(segment_matmul(in_order, guarded(ptr, ptr[-1] == rows), weight, bias), positions)
    types, order = types.sort(stable=True)
    singly = torch.arange(rows + 1, device=x.device)
    out = segment_matmul(gather_sum(x, order, singly), _sorted_offsets(types, num_types), weight, bias)
    return gather_sum(out, order.argsort(), singly)


class HeteroLinear(torch.nn.Module):
    """``out[i] = x[i] @ weight[type_vec[i]] + bias[type_vec[i]]``, with the state dict of PyTorch Geometric's layer.

    A type out of range, or out of order with ``is_sorted``, raises if ``type_vec`` is on the CPU. On a GPU, which is
    never waited for, it fills the output with NaN.

    Args:
        is_sorted: Promises that ``type_vec`` never falls, which saves a sort and two copies.

    Example:
        >>> layer = HeteroLinear(8, 16, num_types=3)
        >>> layer(torch.ones(4, 8), torch.tensor([2, 0, 2, 0])).shape
        torch.Size([4, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_types: int,
        is_sorted: bool = False,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in {"in_channels": in_channels, "out_channels": out_channels, "num_types": num_types}.items():
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_types = num_types
        self.is_sorted = is_sorted
        self.weight = torch.nn.Parameter(torch.empty(num_types, in_channels, out_channels, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(num_types, out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each type's parameters from the distribution of ``torch.nn.Linear``."""
        bound = self.in_channels**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        """Maps ``[N, in_channels]`` and ``[N]`` to ``[N, out_channels]``."""
        return hetero_linear(x, type_vec, self.weight, self.bias, self.is_sorted)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, num_types={self.num_types}, is_sorted={self.is_sorted}, "
            f"bias={self.bias is not None}"
        )
