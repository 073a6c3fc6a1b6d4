"""pq2_linear on the projections of the 27B and 4B models, and sweeps over the rows and tokens between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._explain import overridden
from tilewright._info import host_module

from . import decode_chain, ternary_weights
from .graphs import GraphCase, environment
from .harness import limit_us, training_step
from .ternary_weights import Weights

DECODED_TOKENS = 8
SHAPES = [
    (5120, 6144),
    (10240, 5120),
    (17408, 5120),
    (5120, 17408),
    (248320, 5120),
    (1024, 5120),
    (9728, 2560),
    (2560, 9728),
]
# An odd number of groups, the narrow matrices of a 2B model, and a short prompt.
AWKWARD = [(17408, 4224, 1), (6912, 2560, 1), (2560, 6912, 1), (4096, 12288, 300)]
SWEEP = [(rows, 5120, 1) for rows in (2048, 4096, 6144, 6400, 8192, 12288, 16384, 24576, 34816, 65536)]
SWEEP += [(17408, 5120, tokens) for tokens in (2, 4, 9, 16, 24, 32, 48, 64, 128, 256, 512, 1024)]
SWEEP += [(5120, 17408, tokens) for tokens in (16, 64, 256, 2048)]
Linear = Callable[[Tensor, Weights], Tensor]


def listed(linear: Linear, x: Tensor, weights: Weights) -> list[Tensor]:
    return [linear(x, weights)]


def make_case(rows: int, cols: int, tokens: int, device: torch.device, in_detail: bool) -> GraphCase:
    template, x = Weights.random(rows, cols, device), torch.randn(tokens, cols, device=device, dtype=torch.bfloat16)
    peers: dict[str, Linear] = {"torch bf16": ternary_weights.torch_bf16}
    if device.type == "cuda" and tokens <= DECODED_TOKENS:
        peers["torch int4"] = ternary_weights.torch_int4

    def inputs(count: int) -> list[Sequence[Any]]:
        arguments = [(x.clone(), template.copy()) for _ in range(count)]
        for x_and_weights in arguments:
            for peer in peers.values():
                peer(*x_and_weights)  # so that no graph captures the making of its weights
        return list(arguments)

    bytes_moved, flops = template.packed.nbytes + 2 * tokens * (rows + cols), 2 * rows * cols * tokens
    case = GraphCase(
        inputs=inputs,
        ours=partial(listed, ternary_weights.ours),
        peers={name: partial(listed, peer) for name, peer in peers.items()},
        bytes_moved=bytes_moved,
        shape=f"bf16 tokens={tokens}",
        roundings=2,
        most_calls=10**12 // flops,  # a longer run would be at the power limit, and slow the contender after it
        limit_us=partial(limit_us, device, bytes_moved, flops, "bf16"),
    )
    if in_detail:
        choice = tw.explain(tw.pq2_linear, x, template.packed)["forward"]
        case.shape += f", {choice.name} {choice.tile and choice.tile[0]}"
        case.variants["portable"] = environment(TILEWRIGHT_KERNELS="portable")
    if in_detail and tokens <= DECODED_TOKENS:
        case.variants["no dependent launch"] = environment(TILEWRIGHT_PDL="0")
        case.variants |= {
            f"tile {tile}": partial(overridden, row_tile=tile) for tile in host_module().ternary_row_tiles
        }
    return case


def training_case(rows: int, cols: int, tokens: int, device: torch.device) -> GraphCase:
    """The forward pass and the input's gradient."""
    case = make_case(rows, cols, tokens, device, in_detail=False)
    grad = torch.randn(tokens, rows, device=device, dtype=torch.bfloat16)

    def step(linear: Linear, x: Tensor, weights: Weights) -> list[Tensor]:
        return training_step(lambda leaf: linear(leaf, weights), grad, x)

    return replace(
        case,
        ours=partial(step, ternary_weights.ours),
        peers={"torch bf16": partial(step, ternary_weights.torch_bf16)},
        limit_us=partial(limit_us, device, 2 * case.bytes_moved, 4 * rows * cols * tokens, "bf16"),
    )


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    def named(kind: str, sizes: list[tuple[int, int, int]], in_detail: bool) -> Iterator[tuple[str, Any]]:
        for rows, cols, tokens in sizes:
            yield f"ternary/{kind}/{rows}x{cols}/{tokens}", partial(make_case, rows, cols, tokens, device, in_detail)

    if device.type == "cpu":
        yield from named("linear", [(17408, 5120, tokens) for tokens in (1, 8, 64)], False)
        return
    yield from named("linear", [(*shape, tokens) for shape in SHAPES for tokens in (1, DECODED_TOKENS)], True)
    yield from named("linear", AWKWARD, True)
    yield "ternary/decode_chain/27b", partial(decode_chain.make_case, device)
    yield from named("linear", [(17408, 5120, 2048)], True)
    yield "ternary/linear/17408x5120/2048/train", partial(training_case, 17408, 5120, 2048, device)
    yield from named("sweep-linear", SWEEP, False)
