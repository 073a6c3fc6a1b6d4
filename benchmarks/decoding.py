"""Attention with few queries against long keys, beside torch's back ends and a plain reading of K and V."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright import attention

from .graphs import GraphCase, environment
from .harness import copy_bytes_per_us


@dataclass(frozen=True)
class Workload:
    batch: int
    keys: int
    queries: int = 1
    heads: tuple[int, int] = (32, 8)
    dim: int = 128


WORKLOADS = {
    "1x32k": Workload(1, 32768),
    "16x32k": Workload(16, 32768),
    "1x4k": Workload(1, 4096),
    "5x11k": Workload(5, 11000),
    "64x2k": Workload(64, 2048),
    "4x16k-8-queries": Workload(4, 16384, 8),
    "4x16k-d64": Workload(4, 16384, heads=(64, 8), dim=64),
    "4x8k-d256": Workload(4, 8192, heads=(16, 8), dim=256),
}


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True)
    return [out.transpose(1, 2)]


def make_case(workload: Workload, device: torch.device) -> GraphCase:
    batch, (query_heads, key_heads), dim = workload.batch, workload.heads, workload.dim
    shapes = [(batch, workload.queries, query_heads, dim), *2 * [(batch, workload.keys, key_heads, dim)]]
    key_and_value_bytes = 4 * batch * workload.keys * key_heads * dim
    return GraphCase(
        inputs=lambda calls: [
            [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes] for _ in range(calls)
        ],
        ours=lambda q, k, v: [attention(q, k, v)],
        peers={
            "torch flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
            "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        },
        bytes_moved=key_and_value_bytes,
        shape=f"bf16 B={batch} Sq={workload.queries} Sk={workload.keys} Hq={query_heads} Hkv={key_heads} D={dim}",
        variants={"portable": environment(TILEWRIGHT_KERNELS="portable")},
        alternatives={"sum of K and V": lambda _, k, v: [k.sum(), v.sum()]},
        roundings=2,
        limit_us=lambda: key_and_value_bytes / copy_bytes_per_us(device),
    )


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    """Names, each with a function that makes its tensors."""
    for name, workload in WORKLOADS.items() if device.type == "cuda" else ():
        yield f"decoding/{name}", partial(make_case, workload, device)
