"""The fused norms and transforms on the 27B model's widths, and a sweep over the token counts between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import tilewright as tw
from tilewright import _plain

from .graphs import Function, GraphCase, compiled, environment
from .harness import training_step

BLOCK = 1024
DECODED_TOKENS = 8  # up to so many stay in cache
SWEEP = [2, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]


@dataclass(frozen=True)
class Operation:
    """Each function takes x, another like it, a weight and signs. PyTorch's takes the matrix too."""

    width: int
    tensors_moved: int
    fused: Function
    unfused: Function
    pytorch: Function


def add_norm_unfused(x: Tensor, residual: Tensor, weight: Tensor, signs: Tensor) -> list[Tensor]:
    total = x + residual
    return [tw.hadamard(tw.rms_norm(total, weight), BLOCK, signs), total]


def add_norm_in_pytorch(x: Tensor, residual: Tensor, weight: Tensor, signs: Tensor, matrix: Tensor) -> list[Tensor]:
    total = x + residual
    return [_plain.rms_norm_hadamard(total, weight, signs, matrix), total]


OPERATIONS = {
    "rms_norm": Operation(
        5120,
        2,
        lambda x, _, weight, signs: [tw.rms_norm_hadamard(x, weight, signs=signs)],
        lambda x, _, weight, signs: [tw.hadamard(tw.rms_norm(x, weight), BLOCK, signs)],
        lambda x, _, weight, signs, matrix: [_plain.rms_norm_hadamard(x, weight, signs, matrix)],
    ),
    "add_rms_norm": Operation(
        5120,
        4,
        lambda x, residual, weight, signs: tw.add_rms_norm_hadamard(x, residual, weight, signs=signs),
        add_norm_unfused,
        add_norm_in_pytorch,
    ),
    "swiglu": Operation(
        17408,
        3,
        lambda gate, up, _, signs: [tw.swiglu_hadamard(gate, up, BLOCK, signs)],
        lambda gate, up, _, signs: [tw.hadamard(tw.swiglu(gate, up), BLOCK, signs)],
        lambda gate, up, _, signs, matrix: [_plain.hadamard(silu(gate) * up, signs, matrix)],
    ),
}


def random_signs(width: int, device: torch.device) -> Tensor:
    return (torch.randint(2, [width], device=device) * 2 - 1).bfloat16()


def make_inputs(tokens: int, width: int, device: torch.device, count: int) -> list[Sequence[Any]]:
    weight, signs = torch.rand(width, device=device, dtype=torch.bfloat16) + 0.5, random_signs(width, device)
    return [
        (*pair, weight, signs) for pair in torch.randn(count, 2, tokens, width, device=device, dtype=torch.bfloat16)
    ]


def make_case(name: str, tokens: int, device: torch.device, in_detail: bool) -> GraphCase:
    operation = OPERATIONS[name]
    pytorch = partial(operation.pytorch, matrix=_plain.hadamard_matrix(BLOCK, torch.bfloat16, device))
    case = GraphCase(
        inputs=partial(make_inputs, tokens, operation.width, device),
        ours=operation.fused,
        peers={"PyTorch": pytorch},
        bytes_moved=2 * operation.tensors_moved * tokens * operation.width,
        shape=f"bf16, block {BLOCK}, signs",
        roundings=2,
        rotates=tokens > DECODED_TOKENS,
    )
    if in_detail:
        torch.compiler.reset()
        case.peers["torch.compile"] = compiled(pytorch)
        case.variants["no dependent launch"] = environment(TILEWRIGHT_PDL="0")
        case.alternatives["unfused"] = operation.unfused
    return case


def training_case(tokens: int, width: int, device: torch.device) -> GraphCase:
    """The norm alone, and both its gradients."""

    def step(
        norm: Callable[[Tensor, Tensor], Tensor], x: Tensor, grad: Tensor, weight: Tensor, _: Tensor
    ) -> list[Tensor]:
        return training_step(norm, grad, x, weight)

    return GraphCase(
        inputs=partial(make_inputs, tokens, width, device),
        ours=partial(step, tw.rms_norm),
        peers={"PyTorch": partial(step, lambda x, weight: torch.rms_norm(x, [width], weight, 1e-6))},
        bytes_moved=2 * 5 * tokens * width,
        shape="bf16, forward and both gradients",
        roundings=2,
    )


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    on_gpu = device.type == "cuda"
    for name, operation in OPERATIONS.items():
        for tokens in [1, 8, 8192] if on_gpu else [128]:
            yield f"hadamard/{name}/{tokens}x{operation.width}", partial(make_case, name, tokens, device, on_gpu)
    for width in [4096, 2880] if on_gpu else []:
        yield f"hadamard/plain_rms_norm/16384x{width}/train", partial(training_case, 16384, width, device)
    for tokens in SWEEP if on_gpu else []:
        yield f"hadamard/sweep-rms_norm/{tokens}x5120", partial(make_case, "rms_norm", tokens, device, False)
