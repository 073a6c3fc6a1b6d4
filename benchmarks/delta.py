"""The gated delta rule with the heads of the 27B, beside flash-linear-attention (`pip install fla-core`)."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright import gated_delta_rule

from .graphs import GraphCase
from .harness import copy_bytes_per_us

KEY_HEADS, VALUE_HEADS, DIM = 16, 48, 128
PEER = "flash-linear-attention"
# Sequences, and tokens of each.
WORKLOADS = {
    "prefill/1x8192": (1, 8192),
    "prefill/8x2048": (8, 2048),
    "prefill/1x300": (1, 300),
    "decode/1": (1, 1),
    "decode/32": (32, 1),
}


def arguments(batch: int, tokens: int, device: torch.device) -> list[Tensor]:
    q, k, v = (
        torch.randn(batch, tokens, heads, DIM, device=device, dtype=torch.bfloat16)
        for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)
    )
    g, beta = torch.randn(2, batch, tokens, VALUE_HEADS, device=device).sigmoid()
    return [q, k, v, g.log() / 16, beta.bfloat16(), torch.randn(batch, VALUE_HEADS, DIM, DIM, device=device) / 16]


def peer(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    forms = importlib.import_module("fla.ops.gated_delta_rule")
    rule = forms.fused_recurrent_gated_delta_rule if q.shape[1] == 1 else forms.chunk_gated_delta_rule
    return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


def make_case(batch: int, tokens: int, device: torch.device) -> GraphCase:
    bytes_moved = batch * DIM * (4 * tokens * (KEY_HEADS + VALUE_HEADS) + 8 * VALUE_HEADS * DIM)
    return GraphCase(
        inputs=lambda calls: [arguments(batch, tokens, device) for _ in range(calls)],
        ours=partial(gated_delta_rule, normalize=True),
        peers={PEER: peer},
        bytes_moved=bytes_moved,
        shape=f"bf16 B={batch} T={tokens} Hk={KEY_HEADS} Hv={VALUE_HEADS} D={DIM}",
        roundings=4,
        precision=torch.bfloat16,
        limit_us=lambda: bytes_moved / copy_bytes_per_us(device),
    )


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    """Names, each with a function that makes its tensors."""
    for name, sizes in WORKLOADS.items() if device.type == "cuda" and importlib.util.find_spec("fla") else ():
        yield f"delta/{name}", partial(make_case, *sizes, device)
