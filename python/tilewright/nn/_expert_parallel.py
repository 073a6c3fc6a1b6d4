"""Takes each token to the ranks that hold its experts, and their results back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.moe_routing import moe_combine, moe_dispatch
from ..ops.torch_private import not_compiled
from ..ops.transforms import refuse_transforms


class _Exchange(torch.autograd.Function):
    """Rank r is sent `sent[r]` rows, and sends `received[r]`. Gradients go the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: "dist.ProcessGroup") -> Tensor:
        ctx.way_back = (received, sent, group)
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


def _in_autocast_dtype(hidden: Tensor) -> Tensor:
    """The experts would cast it anyway, after twice the bytes had travelled."""
    if hidden.dtype == torch.float32 and torch.is_autocast_enabled(hidden.device.type):
        return hidden.to(torch.get_autocast_dtype(hidden.device.type))
    return hidden


# Each batch has other counts, and would be compiled anew.
@not_compiled
def run_on_owners(
    run_held: Callable[[Tensor, Tensor, Tensor], Tensor],
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    num_experts: int,
    group: "dist.ProcessGroup",
) -> Tensor:
    """`run_held` is the layer of this rank's experts alone, which it numbers from 0.

    No step depends on whether there are rows, so that all ranks run the same collectives, forward and backward.
    """
    refuse_transforms("expert parallelism", hidden, top_k_weights)
    # Sorted by expert is sorted by rank too. A rank that raised alone, at a bad id, would leave the others waiting.
    ids = top_k_index.clamp(-1, num_experts)
    rows, ptr, positions = moe_dispatch(_in_autocast_dtype(hidden), ids, num_experts)

    # Each rank is told how many rows each of its experts gets, whether their gradient is wanted back, and of bad ids.
    counts = ptr.diff().view(group.size(), -1)
    told = torch.nn.functional.pad(counts, (0, 2), value=int(rows.requires_grad))
    told[:, -1] = (is_bad := ids != top_k_index).any()
    heard = torch.empty_like(told)
    dist.all_to_all_single(heard, told, group=group)
    heard_counts = heard[:, :-2]
    sent, received, wants_gradient, has_bad = torch.stack([counts.sum(1), heard_counts.sum(1), *heard.T[-2:]]).tolist()
    if any(has_bad):
        got = int(top_k_index[is_bad][0]) if has_bad[group.rank()] else f"another id on rank {has_bad.index(1)}"
        raise RuntimeError(
            f"top_k_index must name one of the {num_experts} experts, or be -1 or {num_experts} for none, got {got}"
        )

    rows = rows[: sum(sent)]
    if any(wants_gradient) and not rows.requires_grad:
        rows = rows.detach().requires_grad_()  # or this rank would miss the last exchange of the backward pass
    arrived = _Exchange.apply(rows, sent, received, group)
    experts = torch.repeat_interleave(heard_counts.flatten(), output_size=len(arrived)) % counts.shape[1]
    # Weighting is left to the token's own rank, which then adds the slots up just as a single process does.
    results = run_held(arrived, experts[:, None], arrived.new_ones(len(arrived), 1))
    return moe_combine(_Exchange.apply(results, received, sent, group), positions, top_k_weights)
