"""The experts of a mixture-of-experts layer, on one device or spread over a process group."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.types import Device

from ..ops.moe import moe_experts
from ._expert_parallel import run_on_owners

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def _experts_per_rank(num_experts: int, group: "dist.ProcessGroup | None") -> int:
    if group is None:
        return num_experts
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be None or a ProcessGroup that includes this rank, got {group!r}")
    if num_experts % group.size():
        raise ValueError(f"num_experts must be a multiple of process_group's {group.size()} ranks, got {num_experts}")
    return num_experts // group.size()


class Experts(torch.nn.Module):
    """The parameters of :func:`tilewright.moe_experts`, under the names that transformers gives them.

    Args:
        num_experts: Of all ranks together.
        bias: Whether both projections have one.
        activation: ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.
        limit: Clamps the gate from above, and the up projection on both sides.
        process_group: Its ranks each hold an equal run of the experts, in rank order, and exchange tokens. All of them
            must then run each forward and backward pass, and a forward pass waits once for the device.

    Example:
        >>> experts = Experts(num_experts=4, hidden_size=8, intermediate_size=16)
        >>> experts(torch.ones(3, 8), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.full((3, 2), 0.5)).shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        limit: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
        if limit is not None and not limit > 0:
            raise ValueError(f"limit must be positive or None, got {limit}")
        held = _experts_per_rank(num_experts, process_group)

        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.limit = None if limit is None else float(limit)
        self.process_group = process_group

        def per_expert(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(held, *shape, device=device, dtype=dtype))

        self.gate_up_proj = per_expert(2 * intermediate_size, hidden_size)
        self.down_proj = per_expert(hidden_size, intermediate_size)
        self.gate_up_proj_bias = per_expert(2 * intermediate_size) if bias else None
        self.down_proj_bias = per_expert(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each expert's projections from the distribution of ``torch.nn.Linear``."""
        for weight, bias in ((self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias)):
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                torch.nn.init.uniform_(bias, -bound, bound)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Maps ``[T, H]``, ``[T, k]`` and ``[T, k]`` to ``[T, H]``. An id that names no expert adds nothing."""
        # The operators would find these only after the other ranks have been sent the tokens.
        if hidden.dim() != 2 or hidden.shape[1] != self.hidden_size:
            raise ValueError(f"hidden must have shape [T, {self.hidden_size}], got {list(hidden.shape)}")
        if top_k_weights.shape != top_k_index.shape:
            raise ValueError(
                f"top_k_weights must have top_k_index's shape {list(top_k_index.shape)}, "
                f"got {list(top_k_weights.shape)}"
            )
        if self.process_group is not None:
            return run_on_owners(
                self._run_held, hidden, top_k_index, top_k_weights, self.num_experts, self.process_group
            )
        return self._run_held(hidden, top_k_index, top_k_weights)

    def _run_held(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        parameters = (self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias)
        return moe_experts(hidden, top_k_index, top_k_weights, *parameters, self.activation, self.limit)

    def extra_repr(self) -> str:
        ranks = "" if self.process_group is None else f", ranks={self.process_group.size()}"
        return (
            f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, "
            f"bias={self.down_proj_bias is not None}, activation={self.activation!r}, limit={self.limit}{ranks}"
        )
