"""The MXFP8 casts on the shapes of training, and a sweep over the sizes between them."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import tilewright as tw
from tilewright import _plain

from .graphs import Function, GraphCase, compiled

CODE = 1 + 1 / 32  # bytes for each element, with its share of the scale


@dataclass(frozen=True)
class Peer:
    quantize: Function
    dequantize: Function


def torchao_peer() -> Peer:
    mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor")
    return Peer(
        lambda x: mx.to_mx(x, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)[::-1],
        lambda data, scales: [mx.to_dtype(data, scales, data.dtype, 32, torch.bfloat16)],
    )


def both(peer: Peer, x: Tensor) -> list[Tensor]:
    return [*peer.quantize(x), *peer.quantize(x.T.contiguous())]


def both_swizzled(peer: Peer, x: Tensor) -> list[Tensor]:
    def swizzled(scales: Tensor) -> Tensor:
        return scales.view(torch.uint8).view(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()

    data, scales, data_t, scales_t = both(peer, x)
    return [data, swizzled(scales), data_t, swizzled(scales_t)]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return silu(gate) * up


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * silu(gate)], dim=-1)


@dataclass(frozen=True)
class Operation:
    widths: list[int]  # of each input, in multiples of the case's
    bytes_per_element: float
    ours: Function
    theirs: Function  # takes a Peer first
    differing_codes: float = 0


OPERATIONS = {
    "rows": Operation([1], 2 + CODE, tw.mxfp8_quantize, lambda peer, x: peer.quantize(x)),
    "columns": Operation(
        [1],
        2 + CODE,
        partial(tw.mxfp8_quantize, dim=-2),
        lambda peer, x: [result.view(torch.uint8).T.contiguous() for result in peer.quantize(x.T.contiguous())],
    ),
    "both": Operation([1], 2 + 2 * CODE, tw.mxfp8_quantize_both, both),
    "dequantize": Operation(
        [1], 2 + CODE, lambda *pair: [tw.mxfp8_dequantize(*pair)], lambda peer, *pair: peer.dequantize(*pair)
    ),
    "both_swizzled": Operation([1], 2 + 2 * CODE, partial(tw.mxfp8_quantize_both, swizzle=True), both_swizzled),
    "both_dbias": Operation(
        [1], 2 + 2 * CODE, tw.mxfp8_quantize_both_dbias, lambda peer, x: [*both(peer, x), x.sum(0)]
    ),
    # The activations differ in their last bits.
    "both_swiglu": Operation(
        [2],
        4 + 2 * CODE,
        lambda x: tw.mxfp8_quantize_both_gated(x, "silu"),
        lambda peer, x: both(peer, swiglu(x)),
        differing_codes=1e-3,
    ),
    "both_swiglu_backward": Operation(
        [1, 2],
        6 + 4 * CODE,
        lambda grad, x: tw.mxfp8_quantize_both_gated_backward(grad, x, "silu"),
        lambda peer, grad, x: both(peer, swiglu_backward(grad, x)),
        differing_codes=1e-3,
    ),
}
UNFUSED = ["rows", "columns", "both", "dequantize"]
SWEEP = [256, 512, 1024, 1536, 2048, 2880, 3072, 4096, 4099, 4104, 6144, 8192, 12288, 16384]


def make_inputs(name: str, size: int, device: torch.device, count: int) -> list[Sequence[Any]]:
    def arguments() -> Sequence[Tensor]:
        xs = [torch.randn(size, size * width, device=device, dtype=torch.bfloat16) for width in OPERATIONS[name].widths]
        return tw.mxfp8_quantize(xs[0]) if name == "dequantize" else xs

    return [arguments() for _ in range(count)]


def make_case(name: str, size: int, device: torch.device, compiles: bool) -> GraphCase:
    operation = OPERATIONS[name]
    peers: dict[str, Function] = {"PyTorch": partial(operation.theirs, Peer(_plain.mxfp8, _plain.mxfp8_dequantize))}
    if compiles:
        torch.compiler.reset()
        peers["torch.compile"] = compiled(peers["PyTorch"])
        if find_spec("torchao"):
            peers["torchao compiled"] = compiled(partial(operation.theirs, torchao_peer()))
    return GraphCase(
        inputs=partial(make_inputs, name, size, device),
        ours=operation.ours,
        peers=peers,
        bytes_moved=round(operation.bytes_per_element * size * size),
        shape="bf16 and E4M3, ceil",
        differing_codes=operation.differing_codes,
    )


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    """Names, each with a function that makes the case. The CPU runs each operation once, at a modest size."""
    on_gpu = device.type == "cuda"
    for name in OPERATIONS:
        for size in [2048] if not on_gpu else [4096, 8192] if name in UNFUSED else [8192]:
            yield f"mxfp8/{name}/{size}x{size}", partial(make_case, name, size, device, on_gpu)
    for name in UNFUSED if on_gpu else []:
        for size in SWEEP:
            yield f"mxfp8/sweep-{name}/{size}x{size}", partial(make_case, name, size, device, False)
