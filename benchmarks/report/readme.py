"""The README's tables: whole jobs, and kernels."""

from ..harness import fastest_peer
from .pages import filled
from .results import ROOT, families, load
from .tables import escaped, factor, markdown, microseconds

PAGE = ROOT / "README.md"
# By case: the job, its one line, and what was timed.
JOBS = {
    "pyg/rgcn/triples": ("[A graph network](docs/pyg.md) in PyG", "`pyg.enable()`", "an RGCN's step on 102 relations"),
    "moe/qwen3/train": (
        "[Training a mixture of experts](docs/transformers.md#experts)",
        '`experts_implementation="tilewright"`',
        "a step of a Qwen3 layer's experts",
    ),
    "float8/model-llama-8b": (
        "[Training in FP8](docs/float8.md)",
        '`convert_to_float8(model, "delayed")`',
        "a step of four Llama-8B layers",
    ),
    "attention/llama-packed/train": (
        "[Deterministic attention](docs/transformers.md) in transformers",
        '`attn_implementation="tilewright"`',
        "a step of two Llama-8B layers, on packed samples",
    ),
    "generation/27b/decode/1": (
        "[A chat with a ternary model](docs/generation.md)",
        "`tilewright-chat model.gguf`",
        "a token of a 27B model, with random weights",
    ),
    "invariant/train": (
        "[Identical bits for RL](docs/same-bits.md)",
        "`make_batch_invariant(model)`, under `batch_invariant()`",
        "a step of four Qwen3-8B layers, whose norms it fuses",
    ),
}
PEERS = {"default": "the unconverted model"}
HEADLINES = {
    "gemm/fb15k/bf16/train": "Grouped GEMM: 474 relations, 544K rows, training step",
    "fp8/cast_transpose/8192x8192": "FP8 cast and transpose: 8192 x 8192",
    "mxfp8/both/8192x8192": "MXFP8 cast both ways: 8192 x 8192",
    "hadamard/rms_norm/1x5120": "RMS norm and Hadamard: one token of 5120",
    "ternary/linear/17408x5120/1": "Ternary GEMM: 17408 x 5120, one token",
    "attention/causal-8k/fwd": "Causal attention: 2 x 8192 tokens, forward",
    "attention/causal-8k/bwd": "The same, backward; only ours is deterministic",
}


def rendered_page() -> str:
    rows = {row["case"]: row for family in families("h100") for row in load("h100", family)}

    def cells(case: str) -> list[str]:
        us, (peer, peer_us) = rows[case]["us"], fastest_peer(rows[case])
        return [HEADLINES[case], microseconds(us), escaped(peer), factor(peer_us / us)]

    def job_cells(case: str) -> list[str]:
        (job, line, timed), (peer, peer_us) = JOBS[case], fastest_peer(rows[case])
        return [
            job,
            line,
            f"**{factor(peer_us / rows[case]['us'])}** as fast as {escaped(PEERS.get(peer, peer))}",
            timed,
        ]

    jobs = markdown(["Job", "What it takes", "Speed on an H100", "Timed"], list(map(job_cells, JOBS)))
    header = ["Kernel, in bf16 on an H100", "Microseconds", "Fastest peer in the run", "Speed-up"]
    return filled(PAGE, {"jobs": jobs, "headlines": markdown(header, list(map(cells, HEADLINES)))})
