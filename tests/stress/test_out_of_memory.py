"""A failed allocation raises an error that says so, leaks nothing, and leaves later calls as they were."""

import gc

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_same_bits
from tests.properties.stored import map_stored
from tests.stress.workloads import names_of, repeatable, results_of

HUGE = 2**24
E4M3 = torch.float8_e4m3fn

# Each takes `ones(*shape)`, whose results take no memory, and needs more than an address space holds.
TOO_LARGE = {
    "gemm": lambda ones: tw.segment_matmul(ones(HUGE, 8), torch.tensor([0, HUGE]), ones(1, 8, HUGE)),
    "gemm, lists": lambda ones: tw.grouped_matmul([ones(8, 8), ones(HUGE, 8)], [ones(8, 8), ones(8, HUGE)]),
    "gemm, dense": lambda ones: tw.linear(ones(HUGE, 8), ones(HUGE, 8)),
    "moe": lambda ones: tw.moe_dispatch(ones(1024, 2**38), ones(1024, 1, dtype=torch.int32), 2),
    "fp8": lambda ones: tw.fp8_cast_transpose(ones(HUGE, HUGE), ones(1, dtype=torch.float32)),
    "mxfp8": lambda ones: tw.mxfp8_quantize_both(ones(HUGE, HUGE)),
    "hadamard": lambda ones: tw.swiglu_hadamard(ones(HUGE, HUGE), ones(HUGE, HUGE)),
    "fp8, a copy of the input": lambda ones: tw.fp8_amax(ones(4, 1, 1).clone().expand(4, HUGE, HUGE)),
    "ternary": lambda ones: tw.pq2_quantize(ones(2**28, HUGE)),
    "delta": lambda ones: tw.causal_conv_silu(ones(1024, HUGE, 2**14), ones(2**14, 4)),
    "attention": lambda ones: tw.attention(ones(1, HUGE, 2**18, 64), *[ones(1, 1, 1, 64)] * 2),
}

# Tens of megabytes each, in several allocations.
DTYPE = {"dtype": torch.bfloat16, "source": torch.bfloat16, "precision": "bf16"}
SIZEABLE = {
    "segment_matmul": {"rows": 30_000, "k": 256, "n": 256, "groups": 5, "bias": True},
    "moe_experts": {"tokens": 4096, "k": 2, "experts": 4, "width": 512, "inner": 512, "bias": True, "limit": None},
    "fp8_cast_transpose_dbias": {"rank": 2, "rows": 4096, "cols": 2048, "dtype": E4M3},
    "mxfp8_quantize_both_dbias": {"rank": 2, "rows": 4096, "cols": 2048, "dtype": E4M3},
    "add_rms_norm_hadamard": {"rank": 2, "rows": 2048, "cols": 2048, "block": 1024},
    "pq2_linear": {"tokens": 1024, "lead": [1024], "rows": 4096, "cols": 1152, "group": 128},
    "gated_delta_rule": {"batch": 3, "key_heads": 3, "group": 3, "tokens": 4096, "key_runs": 16, "value_runs": 16},
    "attention": {"batch": 2, "queries": 2048, "keys": 2048, "key_heads": 2, "group": 4, "dim": 128},
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_result_that_no_memory_holds(device, name):
    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones([1] * len(shape), dtype=dtype, device=device).expand(shape)

    cases = [repeatable(case) for case in names_of(name.partition(",")[0], 1)]
    expected = [results_of(case, device) for case in cases]
    with pytest.raises(torch.OutOfMemoryError, match=f"^{device.type.upper()} out of memory. "):
        TOO_LARGE[name](ones)
    for case, results in zip(cases, expected, strict=True):
        assert_same_bits(results_of(case, device), results)


@pytest.mark.parametrize("way", ["torch.ops", "backward", "compiled"])
def test_every_way_in_raises_the_same_error(device, way):
    huge = torch.ones(1, 1, device=device, requires_grad=True).expand(HUGE, HUGE)
    run = {
        "torch.ops": lambda: torch.ops.tilewright.transpose(huge),
        "backward": lambda: tw.moe_combine(huge, torch.zeros(1, 1, dtype=torch.int32, device=device)).sum().backward(),
        "compiled": lambda: torch.compile(tw.transpose, backend="aot_eager", fullgraph=True)(huge.detach()),
    }[way]
    with pytest.raises(torch.OutOfMemoryError, match="tilewright could not allocate"):
        run()


@pytest.fixture
def limit_memory(gpu):
    """Lets torch's allocator take so many bytes more than it holds in use."""

    def limit(extra):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_reserved() + extra) / total, 1.0))

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("operator_name", SIZEABLE)
def test_memory_that_ends_at_each_allocation_in_turn(gpu, limit_memory, operator_name):
    fixed = DTYPE | {"dense": True, "special": False, "gradient_chance": 1} | SIZEABLE[operator_name]
    case = repeatable(f"{operator_name}:0", **fixed)

    def run(limit):
        """The results on the CPU, or the error's text."""
        args = map_stored(lambda stored: stored.view(stored.memory.to(gpu)), case.args)
        limit_memory(limit)
        try:
            results = case.call(*args)
        except torch.OutOfMemoryError as error:
            return str(error)
        finally:
            limit_memory(2**50)
        return [result.cpu() for result in results]

    expected = run(2**50)
    gc.collect()
    held, failures = torch.cuda.memory_allocated(), 0
    while isinstance(outcome := run(failures * 2**22), str):
        assert "CUDA out of memory." in outcome
        failures += 1
        assert failures < 200
    assert_same_bits(outcome, expected)
    gc.collect()
    assert failures > 0 and torch.cuda.memory_allocated() == held
