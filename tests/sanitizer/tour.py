"""Property cases with their choices fixed, so that together they launch every kernel on the smallest inputs that do."""

from dataclasses import dataclass, replace
from itertools import product

import torch

from tests.fp8.reference import E4M3

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH_PATHS = ["cuda", "cuda-portable"]
PLAIN = {"dense": True, "aligned": True, "large": False, "special": False, "spread": "normal", "gradient_chance": 1}


@dataclass(frozen=True)
class Stop:
    name: str
    path: str
    fixed: dict
    invariant: bool = False

    @property
    def operator(self):
        return self.name.partition(":")[0]

    def __str__(self):
        choices = [f"{name}={value}" for name, value in self.fixed.items() if PLAIN.get(name) != value]
        return " ".join([self.name, self.path, *["invariant"] * self.invariant, *choices]).replace("torch.", "")


def stops(operator, paths=("cuda",), **fixed):
    return [Stop(f"{operator}:0", path, PLAIN | fixed) for path in paths]


def gemm():
    def segments(precision, rows, k, n, paths=("cuda",), **more):
        fixed = {"groups": 3, "bias": True, "transposed": False, "margins": True} | more
        return stops("segment_matmul", paths, precision=precision, rows=rows, k=k, n=n, **fixed)

    for precision in ["bf16", "tf32", "fp32"]:
        for width in [32, 64, 128]:
            yield from segments(precision, 900, width, width, BOTH_PATHS)
        for transposed in [False, True]:
            yield from segments(precision, 500, 648, 264, BOTH_PATHS, transposed=transposed)
        yield from segments(precision, 300, 37, 21)
        yield from segments(precision, 300, 36, 22)
        yield from segments(precision, 300, 133, 138)
    yield from segments("fp16", 500, 648, 128)
    yield from segments("fp64", 700, 70, 40, BOTH_PATHS)
    yield from segments("fp64", 300, 70, 40, dense=False)
    yield from segments("bf16", 4500, 648, 264)  # too many tiles for few_rows_sm90
    yield from segments("bf16", 5000, 256, 512, ["cuda-portable"])  # enough for CUTLASS
    for transposed in [False, True]:
        yield from stops("linear", precision="bf16", rows=9, k=2056, n=520, bias=True, transposed=transposed)
        yield from stops("linear", precision="bf16", rows=100, k=1032, n=520, bias=True, transposed=transposed)
    yield from stops("linear", precision="bf16", rows=1100, k=520, n=2056, bias=True, transposed=False)
    # More tiles than SMs, so that a block goes on to another.
    yield from segments("bf16", 36_000, 64, 64)
    yield from segments("bf16", 700, 136, 136, groups=140)
    yield from segments("tf32", 700, 136, 520, groups=70)
    for precision, transposed in [("bf16", None), ("fp32", "others"), ("fp64", "inputs")]:
        shapes = {"m0": 70, "k0": 1600, "n0": 40, "m1": 130, "k1": 33, "n1": 72}
        yield from stops("grouped_matmul", precision=precision, count=2, bias=True, transposed=transposed, **shapes)
    yield from stops("grouped_matmul", precision="bf16", count=1, transposed=None, m0=1100, k0=520, n0=1032)


def moe():
    def layer(dtype, tokens, experts, width, inner, paths=("cuda",), limit=None):
        sizes = {"tokens": tokens, "experts": experts, "k": 2, "width": width, "inner": inner}
        return stops(
            "moe_experts", paths, dtype=dtype, bias=True, limit=limit, interleaved=False, ids=(-1, experts), **sizes
        )

    yield from layer(BF16, 200, 3, 520, 136, BOTH_PATHS)
    yield from layer(FP16, 200, 3, 136, 72, limit=0.75)
    yield from layer(BF16, 200, 2, 64, 1544)  # from sorted copies
    yield from layer(BF16, 100, 2, 2056, 1032)  # weight gradients that gather
    yield from layer(BF16, 50, 3, 33, 17)
    yield from stops("moe_experts_fp8", BOTH_PATHS, dtype=BF16, tokens=300, experts=3, width=272, inner=80, bias=True)
    yield from stops("moe_experts_fp8", dtype=BF16, tokens=300, experts=3, width=144, inner=128, bias=False)
    yield from stops("moe_experts_gpt_oss", BOTH_PATHS, dtype=BF16, tokens=200, experts=3, width=264, inner=136)
    for width in [64, 7]:
        yield from stops("moe_dispatch", dtype=BF16, experts=40, tokens=1500, k=2, width=width)
        yield from stops("moe_combine", dtype=BF16, tokens=70, k=3, width=width, weighted=True)
        yield from stops("gather_sum", dtype=BF16, entries=900, width=width, rows=50, segments=6, weighted=True)
    for n, transposed in [(264, True), (128, True), (264, False)]:
        sizes = {"groups": 3, "rows": 400, "k": 912, "n": n}
        yield from stops(
            "segment_matmul_fp8", BOTH_PATHS[: 1 + (n > 128 and transposed)], dtype=E4M3, transposed=transposed, **sizes
        )
    fnuz = {"dtype": torch.float8_e4m3fnuz, "groups": 2, "rows": 150, "k": 259, "n": 131}
    yield from stops("segment_matmul_fp8", **fnuz)


# Rows that are aligned, and rows that are not.
MATRICES = [{"rank": 2, "rows": 288, "cols": 416}, {"rank": 2, "rows": 259, "cols": 289}]


def fp8():
    casts = ["fp8_cast", "fp8_cast_transpose", "fp8_cast_transpose_dbias", "fp8_cast_transpose_dact_dbias", "fp8_amax"]
    for matrix in MATRICES:
        for operator in casts:
            yield from stops(operator, source=BF16, amax=True, passed=False, **matrix)
        for guess, sums in [(None, True), (0.13, False), (1.04, True)]:
            yield from stops("_fp8_quantize", source=BF16, guess=guess, sums=sums, transposed=True, **matrix)
        for dtype in [torch.uint8, BF16, FP32]:
            yield from stops("transpose", dtype=dtype, passed=False, **matrix)
        for block in [(1, 128), (128, 128), (1, -1)]:
            for operator in ["fp8_quantize_blockwise", "fp8_quantize_blockwise_both"]:
                yield from stops(operator, source=BF16, block=block, **matrix)
        yield from stops("fp8_dequantize", dtype=BF16, block=(1, 128), **matrix)
        shapes = {"rows0": matrix["rows"], "cols0": matrix["cols"], "rows1": 32, "cols1": 64}
        yield from stops("fp8_multi_cast_transpose", source=BF16, count=2, amax=True, passed=False, **shapes)
    for operator, fixed in [("fp8_cast_transpose", {"source": BF16}), ("transpose", {"dtype": torch.uint8})]:
        yield from stops(operator, passed=False, rank=2, rows=2048, cols=4096, **fixed)  # wide tiles
    yield from stops("fp8_cast_transpose", ["cuda-nvrtc"], source=BF16, passed=False, rank=2, rows=260, cols=264)
    for recipe, dtype in [("delayed", BF16), ("rowwise", FP32), ("blockwise", BF16), ("mxfp8", BF16)]:
        yield from stops("float8_linear", dtype=dtype, recipe=recipe, tokens=301, k=1184, n=160)
    yield from stops("fp8_scale_from_amax", rank=1, cols=300)
    yield from stops("fp8_update_scales", count=4)


def mxfp8():
    # The last has enough tiles for the large ones.
    matrices = [*MATRICES, {"rank": 2, "rows": 400 * 128, "cols": 96}]
    for matrix, form in product(matrices, ["", "_dbias", "_gated", "_gated_backward"]):
        yield from stops(f"mxfp8_quantize_both{form}", source=BF16, swizzle=False, **matrix)
    for matrix, dim in product(MATRICES, [-1, -2]):
        yield from stops("mxfp8_quantize", source=FP32, dim=dim, swizzle=True, **matrix)
        yield from stops("mxfp8_dequantize", dtype=BF16, dim=dim, **matrix)


def hadamard():
    for operator in ["hadamard", "rms_norm_hadamard", "add_rms_norm_hadamard", "swiglu_hadamard"]:
        fixed = {"dtype": BF16, "rank": 2, "rows": 5, "signs": True}
        yield from stops(operator, cols=4096, block=2048, **fixed)
        yield from stops(operator, cols=16384, block=8192, **fixed)
        yield from stops(operator, cols=2048, block=2048, dense=False, aligned=False, **fixed)
    for operator in ["rms_norm", "swiglu"]:
        yield from stops(operator, dtype=BF16, rank=2, rows=70, cols=1001)
    yield from stops("rms_norm", dtype=BF16, rank=2, rows=3, cols=16401)
    yield from stops("rms_norm_hadamard", dtype=BF16, rank=2, rows=3300, cols=1024, block=64)  # blocks that loop
    for cols in [64, 384]:  # several rows to a warp
        yield from stops("add_rms_norm_hadamard", dtype=BF16, rank=2, rows=701, cols=cols, block=64)


def ternary():
    def linear(dtype, tokens, rows, cols, paths=("cuda",), group=128, **more):
        fixed = {"lead": [tokens], "rows": rows, "cols": cols, "bias": True, "gradient_chance": 0, "bits": 2} | more
        return stops("pq2_linear", paths, dtype=dtype, group=group, **fixed)

    yield from linear(BF16, 1, 40, 6144, BOTH_PATHS)
    yield from linear(FP16, 8, 40, 3072, BOTH_PATHS, group=64)
    yield from linear(BF16, 3, 40, 3072, BOTH_PATHS, bits=1)
    for rows in [2200, 4300, 5300, 6400]:  # each row tile, and then two tiles a block
        yield from linear(BF16, 5, rows, 1024, BOTH_PATHS)
    yield from linear(BF16, 3, 77, 384, BOTH_PATHS)
    yield from linear(BF16, 13, 19_100, 1152, BOTH_PATHS, bits=1)  # a wide pass
    for tokens in [1, 7]:
        yield from linear(FP32, tokens, 77, 384)
    for tokens, rows, cols in [
        (100, 100, 2560),
        (128, 4000, 512),
        (300, 4000, 512),
        (1100, 4000, 512),
        (2048, 2048, 1024),
        (40, 300, 8192),  # tiles are split
        (250, 17_000, 1536),  # blocks share tiles
    ]:
        yield from linear(BF16, tokens, rows, cols)
    yield from linear(BF16, 140, 77, 384, gradient_chance=1)
    for operator in ["pq2_quantize", "pq2_dequantize", "pq2_embedding"]:
        yield from stops(operator, dtype=BF16, group=128, rows=9, cols=384, rank=0)


def attention():
    plain = {"dtype": BF16, "key_heads": 1, "group": 2, "left": -1, "right": -1, "softcap": 0.0, "causal": True}
    plain |= {"batch": 1, "key_start": False, "key_end": False, "bounds_on_cpu": False, "deterministic": True}
    plain |= {"ranges": False, "other_value_dim": False, "dropout_p": 0.0}

    def call(operator="attention_with_lse", paths=BOTH_PATHS, **fixed):
        return stops(operator, paths, **plain | fixed)

    for dim in [64, 128, 256]:
        yield from call(dim=dim, queries=330, keys=400)
        yield from call(paths=["cuda"], dim=dim, queries=3, keys=900, key_end=True, gradient_chance=0)
    yield from call(paths=["cuda"], dim=80, queries=330, keys=400)
    yield from call(paths=["cuda"], dim=64, queries=330, keys=400, causal=False)  # three warpgroups
    for dim in [40, 104, 160]:
        yield from call(dim=dim, dtype=FP16, queries=200, keys=300, softcap=30.0, left=150, deterministic=False)
    yield from call("attention_varlen_with_lse", dim=64, queries=500, keys=600, sequences=3, margins=True)
    yield from call(paths=["cuda"], dim=64, batch=35, key_heads=2, queries=70, keys=70)  # more items than blocks
    for dim, value_dim in [(64, 128), (192, 128), (256, 64)]:
        dims = {"dim": dim, "other_value_dim": True, "value_dim": value_dim}
        yield from call(**dims, queries=200, keys=300, ranges=True)
        for queries in (3, 200):
            yield from call("attention_paged_with_lse", **dims, queries=queries, keys=900, sequences=2, page_size=48)
    yield from call(paths=["cuda"], dim=192, other_value_dim=True, value_dim=128, queries=330, keys=400)
    yield from call(paths=["cuda"], dim=64, queries=200, keys=300, dropout_p=0.25)
    invariant = [
        *call(paths=["cuda"], dim=128, queries=1, keys=900, key_end=True, gradient_chance=0),  # two passes
        *call("attention_paged_with_lse", ["cuda"], dim=64, queries=2, keys=900, sequences=2, page_size=48),
        *call(paths=["cuda"], dim=256, queries=1, keys=900, left=700, gradient_chance=0),
        *call(dim=128, queries=30, keys=500, gradient_chance=0),
        *call(dim=64, queries=200, keys=300, ranges=True, gradient_chance=0),
    ]
    yield from (replace(stop, invariant=True) for stop in invariant)


def delta():
    sizes = {"dtype": BF16, "batch": 2, "key_heads": 1, "group": 2, "value_runs": 9, "state": True, "normalize": True}
    for tokens, key_runs in [(3, 16), (150, 16), (70, 5)]:
        yield from stops("gated_delta_rule", tokens=tokens, key_runs=key_runs, **sizes)
    for tokens, channels in [(1, 264), (19, 264), (2, 7)]:
        yield from stops("causal_conv_silu", dtype=BF16, taps=4, tokens=tokens, channels=channels, state=True)


def decoding():
    yield from stops(
        "decoding_step", BOTH_PATHS, dtype=BF16, sequences=1, rows=7000, cols=8320
    )  # two laps of the stages
    yield from stops("decoding_step", dtype=FP16, sequences=1, rows=77, cols=384, bits=1)
    for sequences in [3, 11]:
        yield from stops("decoding_step", dtype=BF16, sequences=sequences, rows=300, cols=2048, group=64)


FAMILIES = [attention, delta, decoding, gemm, moe, ternary, hadamard, fp8, mxfp8]
TOUR = [stop for family in FAMILIES for stop in family()]


def in_other_dtypes():
    """The same code in its other instances."""
    for swaps in ({BF16: FP16, FP16: BF16, "bf16": "fp16"}, {BF16: FP32}):
        for stop in TOUR:
            changed = {name: swaps[value] for name, value in stop.fixed.items() if value in tuple(swaps)}
            if changed and not (
                FP32 in changed.values() and stop.operator.startswith(("attention", "pq2_linear", "decoding"))
            ):
                yield replace(stop, fixed=stop.fixed | changed)
