"""Attention's further forms, each beside what a user would run in its place: MLA, ranges, dropout and pages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from tilewright import attention, attention_paged
from tilewright.integrations.transformers import register

from . import decoding
from .attention import ON_CPU, WORKLOADS, Tensors, Workload
from .graphs import GraphCase
from .harness import Case, Run


def case_of(
    tensors: Tensors, backward: bool, ours: Callable[[], Tensor], peers: dict[str, Callable[[], Tensor]]
) -> Case:
    def timed(forward: Callable[[], Tensor]) -> Run:
        return tensors.gradients_of(forward()) if backward else lambda: [forward()]

    workload, timed_peers = tensors.workload, {name: timed(peer) for name, peer in peers.items()}
    return Case(timed(ours), timed_peers, workload.precision, *tensors.work(backward), str(workload))


def mla(workload: Workload, backward: bool, device: torch.device) -> Case:
    """torch's flash kernel needs the values padded to the keys' size."""
    tensors = Tensors(workload, device, backward)
    q, k, v = (heads.transpose(1, 2) for heads in tensors.qkv)

    def padded() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = scaled_dot_product_attention(q, k, pad(v, (0, q.shape[-1] - v.shape[-1])), is_causal=workload.causal)
        return out.transpose(1, 2)[..., : v.shape[-1]]

    peers: dict[str, Callable[[], Tensor]] = {"torch flash": padded}
    arguments = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, workload.causal, False)
    if device.type == "cuda" and torch.backends.cuda.can_use_cudnn_attention(arguments):
        peers["cuDNN"] = tensors.sdpa(SDPBackend.CUDNN_ATTENTION)
    return case_of(tensors, backward, lambda: tensors.ours()[0], peers)


def ranges(workload: Workload, backward: bool, device: torch.device) -> Case:
    tensors = Tensors(workload, device, backward)
    cu_seqlens = tensors.cu_seqlens
    assert cu_seqlens is not None
    start, end = (bounds.repeat_interleave(cu_seqlens.diff())[None] for bounds in (cu_seqlens[:-1], cu_seqlens[1:]))

    def ours() -> Tensor:
        q, k, v = (heads.unsqueeze(0) for heads in tensors.qkv)
        return attention(q, k, v, key_start=start, key_end=end, **tensors.options).squeeze(0)

    return case_of(tensors, backward, ours, {"attention_varlen": lambda: tensors.ours()[0]})


def dropout(workload: Workload, backward: bool, device: torch.device) -> Case:
    """Autograd would run on the forward pass's stream and not the graph's, so both backward operators are called."""
    tensors = Tensors(workload, device, False)
    (q, k, v), grad, aten, ops = tensors.qkv, tensors.grad_out, torch.ops.aten, torch.ops.tilewright

    def ours(rate: float) -> Run:
        if not backward:
            return lambda: [attention(q, k, v, dropout_p=rate)]
        options = {"dropout_p": rate, "dropout_seed": torch.randint(2**62, [1], device=device)}
        results = ops.attention_with_lse(q, k, v, **options)
        return partial(ops._attention_backward, grad, None, q, k, v, *results, *tensors.sequences, **options)

    def flash(rate: float) -> Run:
        forward = partial(aten._flash_attention_forward, q, k, v, *tensors.sequences, rate, False, False)
        if not backward:
            return lambda: [forward()[0]]
        out, lse, *generator, _ = forward()
        return partial(
            aten._flash_attention_backward, grad, q, k, v, out, lse, *tensors.sequences, rate, False, *generator
        )

    case = Case(ours(0.1), {"torch flash": flash(0.1)}, "bf16", *tensors.work(backward), f"{workload} dropout=0.1")
    # The masks differ, so the same kernels are compared at a rate that drops nothing.
    return replace(case, variants={"no dropout": ours(0.0)}, in_graph=True, checked=(ours(1e-12), flash(0.0)))


def paged(workload: decoding.Workload, page_size: int, device: torch.device) -> GraphCase:
    case, batch, width = decoding.make_case(workload, device), workload.batch, -(-workload.keys // page_size)
    order = torch.randperm(batch * width, device=device)
    table = order.argsort().int().view(batch, width)
    cu_seqlens_q = torch.arange(batch + 1, device=device).int() * workload.queries
    lengths = torch.full([batch], workload.keys, device=device).int()

    def in_pages(heads: Tensor) -> Tensor:
        whole_pages = pad(heads, (0, 0, 0, 0, 0, width * page_size - workload.keys))
        return whole_pages.view(-1, page_size, *heads.shape[2:])[order]

    def ours(q: Tensor, _k: Tensor, _v: Tensor, k_cache: Tensor, v_cache: Tensor) -> list[Tensor]:
        out = attention_paged(q.flatten(0, 1), k_cache, v_cache, table, cu_seqlens_q, lengths, workload.queries)
        return [out.view_as(q)]

    return replace(
        case,
        inputs=lambda calls: [[q, k, v, in_pages(k), in_pages(v)] for q, k, v in case.inputs(calls)],
        ours=ours,
        peers={"contiguous": lambda q, k, v, *_: [attention(q, k, v)]},
        shape=f"{case.shape} page={page_size}",
        variants={},
        alternatives={},
    )


def model_step(config: Any, attending: Workload, positions: Tensor, device: torch.device) -> Case:
    """A training step through transformers, on one row with these positions."""
    from transformers import AutoModel

    register()
    precision, dtype = ("bf16", torch.bfloat16) if device.type == "cuda" else ("fp32", torch.float32)
    model, length = AutoModel.from_config(config).to(device, dtype).train(), len(positions)
    tokens, positions = torch.randint(config.vocab_size, (1, length), device=device), positions[None].to(device)
    grad = torch.randn(1, length, config.hidden_size).to(device, dtype)

    def step(implementation: str) -> list[Tensor]:
        model.config._attn_implementation = implementation
        states = model(tokens, position_ids=positions, use_cache=False)[0]
        torch.autograd.grad(states, list(model.parameters()), grad)
        return [states.detach()]

    weights, layers = sum(parameter.numel() for parameter in model.layers.parameters()), config.num_hidden_layers
    flops = 6 * weights * length + layers * (attending.flops(False) + attending.flops(True))
    heads = f"H={attending.heads[0]} D={attending.dim}" + (f" Dv={attending.value_dim}" if attending.value_dim else "")
    shape = f"{precision} B={attending.batch} S={attending.length} layers={layers} hidden={config.hidden_size} {heads}"
    return Case(partial(step, "tilewright"), {"SDPA": partial(step, "sdpa")}, precision, 6 * weights, flops, shape)


def deepseek_step(length: int, heads: int, device: torch.device) -> Case:
    """Two dense layers with DeepSeek-V3's heads."""
    from transformers import AutoConfig

    sizes = {"hidden_size": 32 * heads, "intermediate_size": 128 * heads, "num_hidden_layers": 2, "vocab_size": 1024}
    config = AutoConfig.for_model("deepseek_v3", num_attention_heads=heads, num_key_value_heads=heads, **sizes)
    return model_step(config, Workload(1, length, (heads, heads), 192, value_dim=128), torch.arange(length), device)


def llama_step(samples: int, length: int, heads: int, device: torch.device) -> Case:
    """Two layers of Llama-3-8B's proportions, on samples that are packed into one row."""
    from transformers import AutoConfig

    sizes = {"hidden_size": 128 * heads, "intermediate_size": 448 * heads, "num_hidden_layers": 2, "vocab_size": 1024}
    config = AutoConfig.for_model("llama", num_attention_heads=heads, num_key_value_heads=heads // 4, **sizes)
    attending = Workload(samples, length, (heads, heads // 4), 128)
    return model_step(config, attending, torch.arange(length).repeat(samples), device)


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | GraphCase]]]:
    """Names, each with a function that makes its tensors. On the CPU they are small."""
    small = replace(ON_CPU["causal-2k"], length=256)
    passes = {
        "mla": partial(mla, replace(small, dim=192, value_dim=128)),
        "ranges": partial(ranges, replace(small, batch=4, packed=True)),
    }
    if on_gpu := device.type == "cuda":
        passes = {
            "mla": partial(mla, Workload(1, 4096, (64, 64), 192, value_dim=128)),
            "ranges-32k": partial(ranges, WORKLOADS["packed-32k"]),
            "dropout-512": partial(dropout, Workload(64, 512, (12, 12), 64, causal=False)),
        }
    for name, make in passes.items():
        for mode in ("fwd", "bwd"):
            yield f"attention/{name}/{mode}", partial(make, mode == "bwd", device)
    for name, page_size in {"64x2k": 16, "5x11k": 64}.items() if on_gpu else [("1x4k", 48)]:
        yield f"decoding/paged-{name}", partial(paged, decoding.WORKLOADS[name], page_size, device)
    yield "attention/deepseek/train", partial(deepseek_step, *((4096, 64) if on_gpu else (128, 2)), device)
    for name, sizes in (
        {"llama": (1, 8192, 32), "llama-packed": (8, 1024, 32)}.items() if on_gpu else [("llama-packed", (2, 64, 4))]
    ):
        yield f"attention/{name}/train", partial(llama_step, *sizes, device)
