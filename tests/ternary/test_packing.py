"""pq2_quantize, pq2_dequantize and pq2_embedding, bit for bit."""

import pytest
import torch

import tilewright as tw
from tests.hadamard.reference import every_dtype
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tests.ternary import reference
from tests.ternary.reference import either_group, random_packed


def test_the_bytes_of_a_known_group(device, operator):
    weight = torch.tensor([[0.5, -0.5, 0, 0.5, 0.25, -0.25, 0.2, -0.5] + [0] * 248], device=device)
    packed = operator("pq2_quantize")(weight)
    assert bytes(packed[0].tolist()) == bytes.fromhex("00389212" + "55" * 30 + "0000" + "55" * 32)
    assert operator("pq2_dequantize")(packed)[0].tolist() == [0.5, -0.5, 0, 0.5, 0.5, -0.5, 0, -0.5] + [0] * 248


def test_code_three_is_twice_the_scale(device):
    packed = torch.tensor([[0x00, 0x38, 0b11100100] + [0x55] * 31], dtype=torch.uint8, device=device)
    assert tw.pq2_dequantize(packed)[0, :5].tolist() == [-0.5, 0, 0.5, 1, 0]


@every_dtype
@either_group
@pytest.mark.parametrize("shape", [(1, 128), (3, 384), (67, 5120)], ids=str)
def test_quantize(device, dtype, group, shape):
    weight = (torch.randn(shape, device=device) * torch.logspace(-6, 3, shape[0], device=device)[:, None]).to(dtype)
    weight[0, :128] = torch.randint(-2, 3, [128]) * 0.375  # halves
    with poisoned_allocations():
        packed = [tw.pq2_quantize(view, group) for view in [weight, *layouts(weight).values()]]
    assert_same_bits(packed, [reference.quantize(weight, group)] * len(packed))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e5])
def test_what_fp16_cannot_scale_spoils_its_group_alone(device, value):
    weight = torch.ones(1, 256, device=device)
    weight[0, 7] = value
    restored = tw.pq2_dequantize(tw.pq2_quantize(weight))[0]
    assert not restored[:128].isfinite().any() and (restored[128:] == 1).all()


@every_dtype
@either_group
def test_dequantize_every_scale(device, dtype, group):
    packed = random_packed(512, 128 * group, device, group)
    scales = torch.arange(-(2**15), 2**15, device=device).short().view(torch.uint8).view(512, 128, 2)
    packed.view(512, 128, -1)[..., :2] = scales
    with poisoned_allocations():
        weight = tw.pq2_dequantize(packed, dtype, group)
    torch.testing.assert_close(weight, reference.dequantize(packed, group).to(dtype), rtol=0, atol=0, equal_nan=True)


@every_dtype
@either_group
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_embedding(device, dtype, group, id_type):
    packed = random_packed(50, 3 * group, device, group)
    table, ids = reference.dequantize(packed, group).to(dtype), torch.randint(50, [4, 9], device=device, dtype=id_type)
    for view in (ids, ids.T, ids[:, ::2], ids[0, 0], ids[:0]):
        with poisoned_allocations():
            assert torch.equal(tw.pq2_embedding(view, packed, dtype, group), table[view.long()])


def test_an_id_out_of_range_gives_nan_on_a_gpu(gpu):
    rows = tw.pq2_embedding(torch.tensor([-1, 4, 5, 2**40], device=gpu), random_packed(5, 128, gpu))
    assert rows.isnan().sum(1).tolist() == [128, 0, 128, 128]


@pytest.mark.parametrize("shape", [(0, 128), (3, 0)], ids=str)
def test_empty(device, shape):
    packed = tw.pq2_quantize(torch.ones(shape, device=device))
    assert packed.shape == (shape[0], shape[1] // 128 * 34) and tw.pq2_dequantize(packed).shape == shape
