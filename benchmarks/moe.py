"""A mixture-of-experts layer beside transformers' own, and the FP8 grouped GEMM beside bfloat16's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import fp8_dequantize, fp8_quantize_blockwise, moe_experts, segment_matmul, segment_matmul_fp8

from . import graphs, harness
from .harness import DTYPES, Case, Row, Run


@dataclass(frozen=True)
class Workload:
    tokens: int
    experts: int
    k: int
    width: int
    inner: int
    skewed: bool = False  # then one expert gets half of the slots
    precision: str = "bf16"

    def __str__(self) -> str:
        sizes = f"T={self.tokens} E={self.experts} k={self.k} H={self.width} I={self.inner}"
        return f"{self.precision} {sizes}{' skewed' * self.skewed}"


QWEN3 = Workload(8192, 128, 8, 2048, 768)
TRAINING = {
    "qwen3": QWEN3,
    "fine": Workload(24576, 128, 8, 1536, 256),
    "mixtral": Workload(8192, 8, 2, 4096, 14336),
    "qwen3-skewed": replace(QWEN3, skewed=True),
    **{f"sweep-qwen3-{tokens}": replace(QWEN3, tokens=tokens) for tokens in (1024, 3000, 32768)},
    "sweep-olmoe": Workload(8192, 64, 8, 2048, 1024),
    "sweep-glm": Workload(8192, 32, 4, 5120, 1536),
    "sweep-small": Workload(16384, 16, 2, 768, 512),
}
DECODING = {
    "qwen3-decode": replace(QWEN3, tokens=64),
    **{f"sweep-qwen3-decode-{tokens}": replace(QWEN3, tokens=tokens) for tokens in (1, 8, 256)},
    "sweep-mixtral-decode-1": replace(TRAINING["mixtral"], tokens=1),
}
# The last is one of 32 ranks that share DeepSeek-V3's experts, each of which then gets 4096 rows.
BLOCKWISE = {"dsv3": Workload(8192, 32, 4, 7168, 2048), "qwen3": QWEN3, "dsv3-rank": Workload(32768, 8, 1, 7168, 2048)}
# Groups, rows, K and N.
FP8 = {
    "dsv3-up": (32, 32768, 7168, 4096),
    "dsv3-down": (32, 32768, 2048, 7168),
    "dsv3-up-short": (32, 2048, 7168, 4096),
}
ON_CPU = {"small": Workload(1024, 16, 2, 512, 256, precision="fp32")}


class Layer:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        from transformers import Qwen3MoeConfig  # only this family needs it
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        self.workload, self.device, self.dtype = workload, device, DTYPES[workload.precision]
        sizes = {
            "num_experts": workload.experts,
            "hidden_size": workload.width,
            "moe_intermediate_size": workload.inner,
        }
        config: Any = Qwen3MoeConfig.from_dict(sizes)
        config._experts_implementation = "grouped_mm"
        with device:
            self.peer: Any = Qwen3MoeExperts(config)
        self.parameters = list(self.peer.to(self.dtype).requires_grad_(False).parameters())
        for parameter in self.parameters:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)

    def random_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        workload = self.workload
        logits, index = torch.randn(workload.tokens, workload.experts, device=self.device).topk(workload.k)
        if workload.skewed:
            index[:, ::2] = workload.experts // 2
        hidden = torch.randn(workload.tokens, workload.width, device=self.device, dtype=self.dtype)
        return hidden, index, logits.softmax(1).to(self.dtype)

    def ours(self, hidden: Tensor, index: Tensor, weights: Tensor, recipe: str | None = None) -> Tensor:
        return moe_experts(hidden, index, weights, self.parameters[0], self.parameters[1], recipe=recipe)

    def bytes_in_use(self, index: Tensor) -> int:
        return len(index.unique()) * sum(parameter[0].nbytes for parameter in self.parameters)


@dataclass
class LayerCase:
    case: Case
    forwards: dict[str, Callable[[], Tensor]]


def layer_case(workload: Workload, train: bool, device: torch.device, recipe: str | None = None) -> LayerCase:
    """With a recipe, the peer is our own layer without one."""
    layer = Layer(workload, device)
    hidden, index, weights = layer.random_tokens()
    leaves = [tensor.requires_grad_(train) for tensor in (hidden, weights, *layer.parameters)]
    grad = torch.randn_like(hidden)
    forwards: dict[str, Callable[..., Tensor]] = {"ours": partial(layer.ours, recipe=recipe)}
    forwards |= {"bf16": layer.ours} if recipe else {"transformers grouped_mm": layer.peer}
    bound = {name: partial(forward, hidden, index, weights) for name, forward in forwards.items()}

    def step(forward: Callable[[], Tensor]) -> Run:
        return (lambda: list(torch.autograd.grad(forward(), leaves, grad))) if train else lambda: [forward()]

    peers = {name: step(forward) for name, forward in bound.items()}
    passes = 3 if train else 1
    bytes_moved = passes * (layer.bytes_in_use(index) + 2 * hidden.nbytes)
    flops = passes * 6 * index.numel() * workload.width * workload.inner
    case = Case(peers.pop("ours"), peers, workload.precision, bytes_moved, flops, str(workload))
    return LayerCase(replace(case, precision="fp8", tolerance=0.15) if recipe else case, {**bound})


def decoding_case(workload: Workload, device: torch.device) -> graphs.GraphCase:
    layer = Layer(workload, device)
    made: list[Sequence[Tensor]] = []

    def inputs(calls: int) -> list[Sequence[Tensor]]:
        made.extend(layer.random_tokens() for _ in range(calls))
        return made

    def limit_us() -> float:
        return sum(layer.bytes_in_use(index) for _, index, _ in made) / len(made) / harness.copy_bytes_per_us(device)

    return graphs.GraphCase(
        inputs,
        ours=lambda *tokens: [layer.ours(*tokens)],
        peers={"transformers grouped_mm": lambda *tokens: [layer.peer(*tokens)]},
        bytes_moved=layer.bytes_in_use(layer.random_tokens()[1]),
        shape=str(workload),
        roundings=2,
        limit_us=limit_us,
    )


def fp8_case(groups: int, rows: int, k: int, n: int, device: torch.device) -> Case:
    """The peers multiply the dequantised operands."""
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    inputs, weights = (
        fp8_quantize_blockwise(randn(rows, k)),
        fp8_quantize_blockwise(randn(groups, n, k), block=(128, 128)),
    )
    ptr = torch.tensor([0, *harness.log_normal_sizes(groups, rows, sigma=0.3)], device=device).cumsum(0)
    wide_inputs, wide_other, ends = fp8_dequantize(*inputs), fp8_dequantize(*weights).mT, ptr[1:].int()
    other, other_scale = (tensor.mT for tensor in weights)
    return Case(
        ours=lambda: [segment_matmul_fp8(*inputs, ptr, other, other_scale)],
        peers={"torch._grouped_mm, bf16": lambda: [torch._grouped_mm(wide_inputs, wide_other, ends)]},
        precision="fp8",
        bytes_moved=rows * k + groups * k * n + 2 * rows * n,
        flops=2 * rows * k * n,
        shape=f"G={groups} M={rows} sigma=0.3 K={k} N={n}",
        variants={"segment_matmul, bf16": lambda: [segment_matmul(wide_inputs, ptr, wide_other)]},
    )


def kept_bytes(forward: Callable[[], Tensor]) -> int:
    """What the forward pass leaves allocated beside its result."""
    before = torch.cuda.memory_allocated()
    out = forward()
    return torch.cuda.memory_allocated() - before - out.nbytes


def measure(name: str, case: LayerCase | Case | graphs.GraphCase, device: torch.device, rounds: int, rest: bool) -> Row:
    row = graphs.measure_either(name, case.case if isinstance(case, LayerCase) else case, device, rounds, rest)
    if isinstance(case, LayerCase) and device.type == "cuda":
        row["peer_peak_bytes"] = harness.peak_extra_bytes(*case.case.peers.values())
        row["kept_bytes"], row["peer_kept_bytes"] = map(kept_bytes, case.forwards.values())
    return row


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], LayerCase | Case | graphs.GraphCase]]]:
    """Names, each with a function that makes its tensors."""
    for name, workload in (TRAINING if device.type == "cuda" else ON_CPU).items():
        for mode in ("fwd", "train"):
            yield f"moe/{name}/{mode}", partial(layer_case, workload, mode == "train", device)
    if device.type == "cuda":
        for name, workload in DECODING.items():
            yield f"moe/{name}/fwd", partial(decoding_case, workload, device)
        for name, workload in BLOCKWISE.items():
            for mode in ("fwd", "train"):
                yield (
                    f"moe/blockwise/{name}/{mode}",
                    partial(layer_case, workload, mode == "train", device, "blockwise"),
                )
        for name, sizes in FP8.items():
            yield f"moe/fp8/{name}", partial(fp8_case, *sizes, device)
