"""The modules that a release stores as TorchScript and export files. Together they call every public operator."""

import torch
from torch import Tensor

import tilewright as tw


class Gemm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.other = torch.nn.Parameter(torch.randn(3, 8, 4))
        self.bias = torch.nn.Parameter(torch.randn(3, 4))

    def inputs(self):
        return torch.randn(7, 8), torch.tensor([0, 3, 3, 7])

    def forward(self, x: Tensor, ptr: Tensor) -> list[Tensor]:
        results = tw.grouped_matmul([x[:2], x], [self.other[0], self.other[1]], [self.bias[0], self.bias[1]])
        results.append(tw.segment_matmul(x, ptr, self.other, self.bias))
        results.append(tw.linear(x, self.other[0].T, self.bias[0]))
        return results


class Moe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = tw.nn.Experts(3, 8, 4, bias=True, activation="gelu", limit=0.5)
        data, scale = tw.fp8_quantize_blockwise(torch.randn(3, 4, 8), block=(128, 128))
        self.register_buffer("data", data)
        self.register_buffer("scale", scale)

    def inputs(self):
        return torch.randn(3, 8), torch.tensor([[0, 2], [1, 0], [2, 1]]), torch.rand(3, 2)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> list[Tensor]:
        rows, ptr, positions = tw.moe_dispatch(x, index, 3)
        data, scale = tw.fp8_quantize_blockwise(rows)
        return [
            rows,
            ptr,
            positions,
            self.experts(x, index, weights),
            tw.moe_experts(
                x,
                index,
                weights,
                self.experts.gate_up_proj,
                self.experts.down_proj,
                activation="gpt_oss",
                interleaved=True,
            ),
            tw.moe_combine(rows, positions, weights),
            tw.gather_sum(x, index.flatten(), ptr, weights.flatten()),
            tw.segment_matmul_fp8(data, scale, ptr, self.data.mT, self.scale.mT, torch.float32),
        ]


class Fp8(torch.nn.Module):
    def inputs(self):
        return torch.randn(3, 5), torch.randn(3, 5), torch.tensor([30.0])

    def forward(self, x: Tensor, grad: Tensor, scale: Tensor) -> list[Tensor]:
        amax = torch.zeros_like(scale)
        results = [tw.fp8_cast(x, scale, torch.float8_e5m2, amax), amax, tw.transpose(x), tw.fp8_amax(grad)]
        results.append(tw.fp8_scale_from_amax(scale, margin=1, power_of_two=True))
        results += list(tw.fp8_cast_transpose(x, scale))
        results += list(tw.fp8_cast_transpose_dbias(grad, scale))
        results += list(tw.fp8_cast_transpose_dact_dbias(grad, x, "gelu_tanh", scale))
        results += list(tw.fp8_quantize_blockwise_both(x, power_of_two=True))
        data, scale_inv = tw.fp8_quantize_blockwise(x, block=(128, 128))
        outs, outs_t = tw.fp8_multi_cast_transpose([x, grad[:2]], [scale, scale])
        results += [data, scale_inv, tw.fp8_dequantize(data, scale_inv)]
        return results + outs + outs_t


class Fp8InPlace(torch.nn.Module):
    def inputs(self):
        return torch.randn(4, 4), torch.tensor([30.0]), torch.zeros(1)

    def forward(self, x: Tensor, scale: Tensor, noop: Tensor) -> list[Tensor]:
        dtype = torch.float8_e4m3fn
        outs = [torch.empty_like(x, dtype=dtype) for _ in range(5)]
        tw.fp8_cast(x, scale, dtype, None, noop, outs[0])
        tw.fp8_cast_transpose(x, scale, dtype, None, noop, outs[1], outs[2])
        tw.fp8_multi_cast_transpose([x], [scale], dtype, None, noop, [outs[3]], [outs[4]])
        amax, history, new_scale = tw.fp8_amax(x, torch.zeros_like(scale)), x[:1].abs(), scale.clone()
        tw.fp8_update_scales([amax], [history], [new_scale])
        outs += [amax, history, new_scale, tw.transpose(x, noop, torch.empty_like(x))]
        return outs


class Mxfp8(torch.nn.Module):
    def inputs(self):
        return torch.randn(3, 40), torch.randn(3, 20)

    def forward(self, x: Tensor, grad: Tensor) -> list[Tensor]:
        data, scales = tw.mxfp8_quantize(x, dim=-2, swizzle=True)
        results = [data, scales, tw.mxfp8_dequantize(data, scales, dim=-2, swizzle=True)]
        results += list(tw.mxfp8_quantize_both(x, torch.float8_e5m2, "floor"))
        results += list(tw.mxfp8_quantize_dbias(grad))
        results += list(tw.mxfp8_quantize_both_dbias(grad))
        results += list(tw.mxfp8_quantize_gated(x, "silu"))
        results += list(tw.mxfp8_quantize_both_gated(x, "gelu"))
        results += list(tw.mxfp8_quantize_gated_backward(grad, x, "gelu_tanh"))
        results += list(tw.mxfp8_quantize_both_gated_backward(grad, x, "silu"))
        return results


def random_signs(width):
    return torch.randint(2, [width], dtype=torch.int8) * 2 - 1


class Hadamard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(128))
        self.register_buffer("signs", random_signs(128))

    def inputs(self):
        return torch.randn(1, 128), torch.randn(1, 128)

    def forward(self, x: Tensor, y: Tensor) -> list[Tensor]:
        out, total = tw.add_rms_norm_hadamard(x, y, self.weight, 0.1, 64, self.signs)
        return [
            out,
            total,
            tw.hadamard(x, 128, self.signs, inverse=True),
            tw.rms_norm(x, self.weight),
            tw.rms_norm_hadamard(x, self.weight, block=64, signs=self.signs),
            tw.swiglu(x, y),
            tw.swiglu_hadamard(x, y, 64, self.signs),
        ]


class Ternary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = tw.nn.TernaryEmbedding.from_dense(torch.nn.Embedding(5, 128), group=64)
        self.linear = tw.nn.TernaryLinear.from_dense(torch.nn.Linear(128, 3), block=64, signs=random_signs(128))

    def inputs(self):
        return torch.tensor([4, 0]), torch.randn(2, 128)

    def forward(self, ids: Tensor, weight: Tensor) -> list[Tensor]:
        packed = tw.pq2_quantize(weight)
        return [self.linear(self.embedding(ids)), packed, tw.pq2_dequantize(packed)]


class Attention(torch.nn.Module):
    def inputs(self):
        bounds = [torch.tensor(values, dtype=torch.int32) for values in ([1], [4], [0, 2, 5])]
        return torch.randn(1, 5, 2, 8), torch.randn(1, 5, 1, 8), torch.randn(1, 5, 1, 8), *bounds

    def forward(self, q: Tensor, k: Tensor, v: Tensor, start: Tensor, end: Tensor, cuts: Tensor) -> list[Tensor]:
        results = [tw.attention(q, k, v, causal=True), tw.attention_varlen(q[0], k[0], v[0], cuts, cuts, 3, 3, 0.5)]
        results += list(tw.attention_with_lse(q, k, v, softcap=2.0, key_start=start, key_end=end))
        results += list(tw.attention_varlen_with_lse(q[0], k[0], v[0], cuts, cuts, 3, 3, window_size=(1, 0)))
        pages = (k.expand(2, 5, 1, 8), v.expand(2, 5, 1, 8), torch.stack([start, start - 1]), cuts, cuts[1:], 3)
        results.append(tw.attention_paged(q[0], *pages, causal=True))
        results += list(tw.attention_paged_with_lse(q[0], *pages))
        # A script can also name the operators, and rely on their defaults.
        results.append(torch.ops.tilewright.attention(q, k, v))
        results.append(torch.ops.tilewright.attention_varlen(q[0], k[0], v[0], cuts, cuts, 3, 3))
        return results


class Delta(torch.nn.Module):
    def inputs(self):
        return torch.randn(1, 3, 1, 8), torch.randn(1, 3, 2, 8), torch.rand(1, 3, 2), torch.randn(16, 4)

    def forward(self, k: Tensor, v: Tensor, beta: Tensor, weight: Tensor) -> list[Tensor]:
        out, state = tw.gated_delta_rule(k, k, v, -beta, beta, normalize=True)
        window = v.flatten(2).clone()
        return [out, state, tw.causal_conv_silu(v.flatten(2), weight, window), window]


PROGRAMS = {
    "gemm": Gemm,
    "moe": Moe,
    "fp8": Fp8,
    "fp8_in_place": Fp8InPlace,
    "mxfp8": Mxfp8,
    "hadamard": Hadamard,
    "ternary": Ternary,
    "attention": Attention,
    "delta": Delta,
}
