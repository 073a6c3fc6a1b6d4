"""segment_matmul_fp8 against the float64 product of the dequantised operands."""

import random

import pytest
import torch

from tests.gemm.cases import segment_formula
from tests.helpers.promises import launches, layouts
from tests.moe.reference import Fp8Segments
from tilewright import explain, fp8_quantize_blockwise, segment_matmul_fp8

OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize(("k", "n"), [(256, 384), (400, 56), (77, 131)])
def test_groups_of_every_height(device, out_dtype, k, n):
    Fp8Segments.random(device, [1, 0, 64, 65, 130, 200, 257], k, n, before=3, after=5).check(out_dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_products(device, seed):
    rng = random.Random(seed)
    scale = 6 if device.type == "cuda" else 1
    sizes = [rng.choice([0, rng.randint(1, 9), rng.randint(1, 200 * scale)]) for _ in range(rng.randint(1, 5 * scale))]
    k, n = (rng.choice([16, 16, 16, 1]) * rng.randint(2, 20 * scale) for _ in range(2))
    Fp8Segments.random(device, sizes, k, n, after=rng.randint(0, 2)).check(rng.choice(OUT_DTYPES))


def test_blocks_of_the_cpu_path(device):
    Fp8Segments.random(device, [1030], 16, 2200).check(torch.float32)


@pytest.mark.parametrize("sizes", [[300], [100, 200]], ids=str)
def test_hopper_uses_its_fp8_tensor_cores(gpu, sizes):
    case = Fp8Segments.random(gpu, sizes, 256, 384)
    case.check()
    planned = explain(segment_matmul_fp8, *vars(case).values())["forward"]
    assert any("Fp8Policy" in name for name in launches(case.run)) == (planned.math == "fp8")


def test_fnuz(device):
    Fp8Segments.random(device, [70, 9], 144, 136, dtype=torch.float8_e4m3fnuz).check()


@pytest.mark.parametrize(("sizes", "k", "n"), [([0, 0], 32, 8), ([], 32, 8), ([3], 0, 8), ([3], 32, 0)], ids=str)
@pytest.mark.parametrize("after", [0, 2])
def test_empty_sizes(device, sizes, k, n, after):
    Fp8Segments.random(device, sizes, k, n, after=after).check()


@pytest.mark.parametrize("name", ["inputs", "inputs_scale", "other", "other_scale"])
def test_any_layout(device, name):
    case = Fp8Segments.random(device, [70, 150], 272, 144)
    tensor = getattr(case, name)
    for view in [tensor.contiguous(), tensor[:1].expand_as(tensor), *layouts(tensor).values()]:
        setattr(case, name, view)
        case.check()


def test_long_sums_of_one_sign(device):
    """The FP8 tensor cores' own accumulator would lose these small terms."""
    case = Fp8Segments.random(device, [70], 16384, 16)
    case.inputs, case.other = (tensor.float().abs().to(tensor.dtype) for tensor in (case.inputs, case.other))
    case.check(torch.float32)


def test_a_nan_stays_in_its_row_or_column(device):
    case = Fp8Segments.random(device, [70, 30], 256, 136)
    case.inputs.view(torch.uint8)[5, 200], case.other.view(torch.uint8)[1, 3, 130] = 0x7F, 0xFF
    case.inputs_scale[69, 0] = torch.nan
    expected = torch.zeros(100, 136, dtype=torch.bool, device=device)
    expected[5], expected[69], expected[70:, 130] = True, True, True
    assert torch.equal(case.run()[0].isnan(), expected)


def test_takes_what_the_quantiser_gives(device):
    inputs, weights = torch.randn(90, 400, device=device), torch.randn(2, 200, 400, device=device)
    data, scale = fp8_quantize_blockwise(weights, block=(128, 128))
    ptr = torch.tensor([0, 40, 90])
    out = segment_matmul_fp8(*fp8_quantize_blockwise(inputs), ptr, data.mT, scale.mT)
    exact = segment_formula(inputs, ptr, weights.mT)
    assert (out - exact).norm() < 0.05 * exact.norm()


def test_a_bad_ptr_on_the_gpu_gives_nan(gpu, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    case = Fp8Segments.random(gpu, [70, 30], 256, 136)
    case.ptr[1] = 101
    assert case.run()[0].isnan().all()
