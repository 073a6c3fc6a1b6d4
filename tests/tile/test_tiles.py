"""Each type of csrc/tile alone."""

import pytest
import torch
from torch.nn.functional import pad

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
every_size = pytest.mark.parametrize("size", INTEGERS)


def random_bits(size, *shape, device):
    limits = torch.iinfo(INTEGERS[size])
    return torch.randint(limits.min, limits.max, shape, dtype=INTEGERS[size], device=device)


@every_size
@pytest.mark.parametrize("step", [1, 3])
def test_a_reg_tile_loads_from_any_address_with_zeros_beyond_and_transposes(kernels, size, step):
    a = random_bits(size, 30, 61 * step + 2, device=kernels.device)[:, 1:-1:step]
    out = a.new_ones(64, 32)
    kernels.run(f"transpose_{size}", a, out)
    assert torch.equal(out, pad(a, (0, 3, 0, 2)).T)


@pytest.mark.parametrize("length", [1, 8, 509])
def test_a_reg_tile_rounds_a_run_and_stores_no_more(kernels, length):
    a = torch.randn(1, 2 * length, device=kernels.device)[:, ::2] * torch.logspace(-8, 5, length, device=kernels.device)
    out = a.new_full((1, length + 9), 7, dtype=torch.float16)
    kernels.run("narrow_row", a, out[:, 1:])
    assert torch.equal(out, pad(a.half(), (1, 8), value=7))


def test_a_reg_tile_finds_its_largest_magnitudes(kernels):
    a = torch.randn(32, 64, dtype=torch.bfloat16, device=kernels.device)
    out, patches = a.new_zeros(64, 12), a.abs().view(8, 4, 8, 8).transpose(1, 2).flatten(0, 1)
    kernels.run("magnitudes", a, out)
    assert torch.equal(out, torch.cat([patches.amax(2), patches.amax(1)], 1))


@every_size
@pytest.mark.parametrize(("rows", "cols", "step"), [(32, 64, 1), (29, 45, 1), (3, 5, 1), (29, 45, 2)])
def test_a_staged_tile_writes_its_window_alone(kernels, size, rows, cols, step):
    a, memory = (random_bits(size, *shape, device=kernels.device) for shape in [(rows, cols), (34, 131)])
    expected, window = memory.clone(), (slice(1, 1 + rows), slice(2, 2 + cols * step, step))
    expected[window] = a
    kernels.run(f"stage_{size}", a, memory[window])
    assert torch.equal(memory, expected)


def test_a_smem_tile_has_the_128_byte_swizzle_and_zeros_beyond(kernels):
    a = random_bits(2, 64, 64, device=kernels.device)[:50, :40]
    out, line = a.new_ones(64, 64), torch.arange(64)[:, None]
    kernels.run("dump", a, out)
    units = pad(a, (0, 24, 0, 14)).view(64, 8, 8)
    assert torch.equal(out, units[line, torch.arange(8) ^ line % 8].flatten(1))


@pytest.mark.parametrize("left_transposed", [0, 1])
@pytest.mark.parametrize("right_transposed", [0, 1])
def test_mma_multiplies_smem_tiles_either_way_round(kernels, left_transposed, right_transposed):
    a, b = torch.randint(-9, 10, (2, 64, 64), device=kernels.device).bfloat16()
    expected = (a.T if left_transposed else a).double() @ (b if right_transposed else b.T).double()
    out = torch.empty(64, 64, device=kernels.device)
    kernels.run(f"mma_{left_transposed}{right_transposed}", a, out, b)
    assert torch.equal(out, expected.float()) and torch.equal(b, expected.bfloat16())


def test_a_pipeline_passes_every_stage_to_every_consumer(hopper_kernels):
    a, out = torch.randn(1000, 32, device="cuda"), torch.zeros(2, 1000, 32, device="cuda")
    hopper_kernels.run("pipeline", a, out)
    assert torch.equal(out, a.expand_as(out))


@pytest.mark.parametrize("items", [1, 7, 5000])
def test_a_tile_scheduler_hands_out_each_item_once(hopper_kernels, items):
    counter, counts = torch.zeros(1, 1, dtype=torch.int32, device="cuda"), torch.zeros(2, items, device="cuda")
    hopper_kernels.run("schedule", counter, counts)
    assert counts.eq(1).all()


def test_the_kernels_compile_for_hopper(build):
    assert build(90).exists()
