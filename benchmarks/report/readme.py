"""The README's headline table."""

from ..harness import fastest_peer
from .pages import filled
from .results import ROOT, families, load
from .tables import escaped, factor, markdown, microseconds

PAGE = ROOT / "README.md"
HEADLINES = {
    "gemm/fb15k/bf16/train": "Grouped GEMM: 474 relations, 544K rows, training step",
    "moe/qwen3/train": "Qwen3's experts: 8192 tokens, training step",
    "fp8/cast_transpose/8192x8192": "FP8 cast and transpose: 8192 x 8192",
    "mxfp8/both/8192x8192": "MXFP8 cast both ways: 8192 x 8192",
    "hadamard/rms_norm/1x5120": "RMS norm and Hadamard: one token of 5120",
    "ternary/linear/17408x5120/1": "Ternary GEMM: 17408 x 5120, one token",
    "generation/27b/decode/1": "A token of a ternary 27B model, with random weights",
    "attention/causal-8k/fwd": "Causal attention: 2 x 8192 tokens, forward",
    "attention/causal-8k/bwd": "The same, backward; only ours is deterministic",
}


def rendered_page() -> str:
    rows = {row["case"]: row for family in families("h100") for row in load("h100", family)}

    def cells(case: str) -> list[str]:
        us, (peer, peer_us) = rows[case]["us"], fastest_peer(rows[case])
        return [HEADLINES[case], microseconds(us), escaped(peer), factor(peer_us / us)]

    header = ["Workload, in bf16 on an H100", "Microseconds", "Fastest peer in the run", "Speed-up"]
    return filled(PAGE, {"headlines": markdown(header, list(map(cells, HEADLINES)))})
