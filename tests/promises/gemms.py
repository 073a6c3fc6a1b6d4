"""The families that are built on GEMMs."""

import torch
from torch import Tensor

import tilewright as tw
from tests.attention.reference import Problem, int32
from tests.gemm.cases import Segments
from tests.moe.reference import Fp8Segments, Layer

from .family import Family


class Gemms(torch.nn.Module):
    def forward(self, inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor) -> list[Tensor]:
        results = tw.grouped_matmul([inputs, inputs[2:]], [other[0], other[1]], [bias[0], bias[1]])
        results += [tw.segment_matmul(inputs, ptr, other, bias), tw.segment_matmul(inputs, ptr, other, None, True)]
        results += [tw.linear(inputs, other[0].T, bias[0]), tw.linear(inputs[:3], other[1].T)]
        return results


def gemm_arguments(device, rows, precision="fp32", k=8, n=16):
    case = Segments.random(device, precision, [rows, 0, 17, rows // 2, rows // 5], k, n)
    return case.inputs, case.ptr, case.other, case.bias


def gemm_calls(device):
    case = Segments.random(device, "fp32", [2, 0, 3], 4, 8)
    inputs, other, bias = (tensor.requires_grad_() for tensor in case.operands)
    weight, added = (tensor[0].detach().requires_grad_() for tensor in (other, bias))
    yield "segment_matmul", (inputs, case.ptr, other, bias)
    yield "segment_matmul", (inputs, case.ptr.cpu(), other.detach().mT.contiguous().mT)
    yield "_segment_matmul_backward", (case.grad, case.ptr, inputs, other, True, True, False)
    yield "grouped_matmul", ([inputs], [weight], [added])
    yield "grouped_matmul", ([inputs], [weight])
    yield "linear", (inputs, weight.detach().T.requires_grad_(), added)
    yield "segment_matmul_fp8", tuple(vars(Fp8Segments.random(device, [2, 3], 16, 8)).values())


def regroup(inputs, ptr, *_):
    inputs.normal_()
    ptr[1:3] //= 2


WIDTHS = [(32, 32), (64, 128), (264, 136)]
GEMM = Family(
    Gemms,
    gemm_arguments,
    small=[(9,), (31,), (200,)],
    busy=[
        *((5000, precision, k, n) for precision in ("bf16", "fp16", "fp32", "fp64") for k, n in WIDTHS),
        *((5000, "bf16", 520, 1032), (5000, "fp16", 30, 7), (5000, "bf16", 101, 349), (5000, "fp32", 100, 47)),
    ],
    modest=(250, "bf16", 264, 136),
    opcheck=gemm_calls,
    differentiable=(0, 2, 3),
    any_threads=False,
    change=regroup,
)


class Experts(torch.nn.Module):
    def forward(
        self,
        hidden: Tensor,
        index: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        bias: Tensor,
        down_bias: Tensor,
    ) -> list[Tensor]:
        out = tw.moe_experts(hidden, index, weights, gate_up, down, bias, down_bias, activation="gelu", limit=2.0)
        rows, ptr, positions = tw.moe_dispatch(out, index, gate_up.shape[0])
        codes, scales = tw.fp8_quantize_blockwise(rows)
        other, other_scale = tw.fp8_quantize_blockwise(gate_up, block=(128, 128))
        in_fp8 = tw.segment_matmul_fp8(codes, scales, ptr, other.mT, other_scale.mT)
        return [tw.moe_combine(rows, positions, weights), in_fp8]


def moe_arguments(device, tokens, experts=3, choices=2, width=16, inner=12):
    layer = Layer.random(device, torch.bfloat16, tokens, experts, choices, width, inner, bias=True)
    return layer.operands[0], layer.index, *layer.operands[1:]


def moe_calls(device):
    layer = Layer.random(device, torch.float32, 5, 3, 2, 8, 4, bias=True)
    hidden, weights, *parameters = (tensor.requires_grad_() for tensor in layer.operands)
    positions = torch.tensor([[0, 4], [2, -1], [5, 1], [3, -1], [5, 5]], device=device)
    yield "moe_experts", (hidden, layer.index, weights, *parameters, "gelu", 2.0)
    yield "moe_experts", (hidden, layer.index, weights.detach(), *parameters[:2])
    yield "moe_dispatch", (hidden, layer.index, 3)
    yield "moe_combine", (hidden, positions, weights)
    yield "moe_combine", (hidden, positions)


def reroute(hidden, index, weights, gate_up, *_):
    hidden.normal_()
    index.random_(-1, len(gate_up))


MOE = Family(
    Experts,
    moe_arguments,
    small=[(9,), (31,), (200,)],
    busy=[(1500, 40, 3, 1544, 712), (4, 16, 2, 256, 128), (500, 3, 2, 30, 7)],
    modest=(200, 5, 2, 64, 32),
    opcheck=moe_calls,
    differentiable=(0, 2, 3, 4, 5, 6),
    any_threads=False,
    change=reroute,
)


class Attention(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, cu_seqlens: Tensor, key_end: Tensor, pages: Tensor) -> list[Tensor]:
        results = [tw.attention(q, k, k, causal=True, window_size=(600, -1), key_end=key_end)]
        ranges = torch.minimum(torch.arange(q.shape[1], dtype=torch.int32, device=q.device) + 3, key_end[:, None])
        results.append(tw.attention(q, k, k[..., :32], key_end=ranges))
        cache, q, k, longest = k.detach(), q.flatten(0, 1), k.flatten(0, 1), 2 * q.shape[1]
        results.append(tw.attention_paged(q.detach(), cache, cache, pages, cu_seqlens, key_end, longest))
        results.append(tw.attention_paged_with_lse(q.detach(), cache, cache, pages, cu_seqlens, key_end, longest)[1])
        return results + list(tw.attention_varlen_with_lse(q, k, k, cu_seqlens, cu_seqlens, longest, longest))


def attention_arguments(device, length):
    problem = Problem.padded(device, 3, length, length)
    cu_seqlens = int32([0, length, 2 * length, 3 * length - 1], device)
    key_end, pages = int32([length, length // 2, length - 1], device), int32([[2], [0], [1]], device)
    return problem.q, problem.k, cu_seqlens, key_end, pages


def attention_calls(device):
    options, seed = (None, True, [-1, -1], 0.0, True), torch.tensor([5], device=device)
    padded, packed = Problem.padded(device, 2, 9, 20, dim=(64, 32)), Problem.packed(device, [0, 9, 20])
    for suffix in ("", "_with_lse"):
        yield f"attention_paged{suffix}", (*packed.in_pages(16), *options)
    for problem in (padded, packed):
        for tensor in (problem.q, problem.k, problem.v):
            tensor.requires_grad_()
    yield "attention", (padded.q, padded.k, padded.v, *options, None, int32([20, 12], device))
    yield "attention_with_lse", (padded.q, padded.k, padded.v, *options, int32([[3] * 9] * 2, device), None, 0.2, seed)
    yield "attention_varlen", (packed.q, packed.k, packed.v, *packed.cu_seqlens, *options)
    yield "attention_varlen_with_lse", (packed.q, packed.k, packed.v, *packed.cu_seqlens, *options, 0.2, seed)


def move_bounds(q, k, cu_seqlens, key_end, pages):
    q.normal_()
    cu_seqlens[1] -= 7
    key_end -= 7
    pages.copy_(pages.roll(1))


ATTENTION = Family(
    Attention,
    attention_arguments,
    small=[(10,), (23,), (150,)],
    busy=[(900,)],
    modest=(300,),
    opcheck=attention_calls,
    differentiable=(0, 1),
    change=move_bounds,
)
