"""Which steps are fused, without a GPU."""

import pytest
import torch

from tilewright import H100, Gpu, explain

A100 = Gpu(capability=80, multiprocessors=108, shared_bytes=164 * 1024)
FUSABLE = ["first product", "gate gradient", "down gradient", "gate_up gradient"]


def fused_steps(tokens, experts, k, width, inner, dtype=torch.bfloat16, gpu=H100, transposed=False):
    hidden = torch.empty(tokens, width, dtype=dtype, device="meta")
    gate_up, down = hidden.new_empty(experts, 2 * inner, width), hidden.new_empty(experts, width, inner)
    slots = hidden.new_empty(tokens, k)
    gate_up = gate_up.mT.contiguous().mT if transposed else gate_up
    steps = explain("moe_experts", hidden, slots.long(), slots, gate_up, down, gpu=gpu)
    return [" ".join(word for word in steps[step].name.split("_") if word in ("gathered", "gated")) for step in FUSABLE]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((1500, 40, 3, 1544, 712), ["gathered gated", "gathered gated", "gathered", "gathered"]),
        ((700, 3, 2, 520, 4616), ["gated", "gated", "", ""]),
        ((1, 8, 2, 4096, 14336), ["gathered gated", "gathered gated", "gathered", "gathered"]),
        ((20_000, 4, 1, 256, 64), ["gathered gated", "gathered gated", "gathered", "gathered"]),
    ],
    ids=["narrow experts", "wide experts", "decoding", "long groups"],
)
def test_what_hopper_fuses(sizes, expected):
    assert fused_steps(*sizes) == expected


@pytest.mark.parametrize(
    "change", [{"gpu": A100}, {"dtype": torch.float32}, {"transposed": True}, {"width": 2047}, {"inner": 772}], ids=str
)
def test_everything_else_is_composed(change):
    assert fused_steps(**{"tokens": 8192, "experts": 128, "k": 8, "width": 2048, "inner": 768} | change) == [""] * 4


@pytest.mark.parametrize(
    ("k", "k_major", "chip", "math"),
    [(256, True, H100, "fp8"), (256, False, H100, "bf16"), (250, True, H100, "bf16"), (256, True, A100, "bf16")],
)
def test_fp8_tensor_cores(k, k_major, chip, math):
    inputs = torch.empty(1000, k, dtype=torch.float8_e4m3fn, device="meta")
    other = inputs.new_empty(4, 512, k).mT if k_major else inputs.new_empty(4, k, 512)
    input_scales, other_scales = torch.empty(1000, 2, device="meta"), torch.empty(4, 2, 4, device="meta")
    passes = explain("segment_matmul_fp8", inputs, input_scales, torch.arange(5), other, other_scales, gpu=chip)
    assert passes["forward"].math == math


@pytest.mark.parametrize("slots", [0, 1, 2048, 2049, 65536, 10**7, 2**31 - 2**20])
@pytest.mark.parametrize("experts", [0, 8, 128, 8192])
def test_the_sort_covers_its_slots_in_little_memory(slots, experts):
    hidden, index = torch.empty(slots, 0, device="meta"), torch.empty(slots, 1, dtype=torch.int32, device="meta")
    sort = explain("moe_dispatch", hidden, index, experts, gpu=H100)["sort"]
    span, blocks, workspace_bytes = sort.tile[1], sort.blocks, sort.workspace_bytes
    assert (blocks - 1) * span < max(slots, 1) <= blocks * span
    assert workspace_bytes <= max(72 * 1024, slots)


def test_routing_steps():
    hidden, index = torch.empty(4, 8), torch.zeros(4, 2, dtype=torch.int64)
    assert [step.name for step in explain("moe_dispatch", hidden, index, 3).values()] == ["cpu", "cpu"]
    assert explain("moe_dispatch", hidden, index, 3, gpu=H100)["sort"].blocks == 1
    assert explain("moe_combine", hidden, index, gpu=H100)["forward"].name == "combine"
