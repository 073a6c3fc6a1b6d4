"""Eager calls go past the dispatcher only where it would change nothing."""

import ctypes
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tests.helpers.operators import Operators
from tests.helpers.promises import assert_same_bits
from tests.promises.test_promises import FAMILIES
from tilewright.libtilewright import run_directly
from tilewright.ops.library import with_defaults
from tilewright.ops.torch_private import tree_leaves, tree_map_only

SWIGLU = torch.ops.tilewright.swiglu.default


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_results_and_writes_are_the_dispatchers(device, family):
    for name, given in family.opcheck(device):
        op = getattr(torch.ops.tilewright, name).default
        direct, dispatched = (
            tree_map_only(torch.Tensor, lambda x: x.detach().clone(), with_defaults(op)(given)) for _ in range(2)
        )
        actual = run_directly(op, direct)
        if isinstance(given[0], list):
            assert actual is NotImplemented
            continue
        with Operators():
            expected = op(*dispatched)
        assert type(actual) is type(expected), name
        leaves = (tree_leaves(both) for both in ([actual, direct], [expected, dispatched]))
        assert_same_bits(*([leaf for leaf in each if isinstance(leaf, torch.Tensor)] for each in leaves))


def test_tensors_whose_memory_is_not_their_values():
    x = torch.randn(4, 8)
    negated, zeros = torch.complex(x, -x).conj().imag, torch._efficientzerotensor(5, 8)[1:]
    assert negated.is_neg() and torch.equal(tw.swiglu(negated, x), tw.swiglu(x, x))
    assert not tw.swiglu(x, zeros).any()
    conjugated = torch.view_as_complex(x.half().view(4, 4, 2)).conj()
    assert torch.equal(torch.view_as_real(tw.transpose(conjugated)), torch.view_as_real(conjugated.resolve_conj().T))
    assert tw.swiglu(*[x.to("meta")] * 2).is_meta
    with pytest.raises(RuntimeError, match="dense"):
        tw.swiglu(x, x.to_sparse())
    escaped = []
    torch.func.grad(lambda wrapper: escaped.append(wrapper) or wrapper.sum())(x)
    assert torch.equal(tw.swiglu(escaped[0], x), tw.swiglu(x, x))

    class Marked(torch.Tensor):
        pass

    assert type(tw.swiglu(x.as_subclass(Marked), x)) is Marked
    leaf = x.clone().requires_grad_()
    (batched,) = torch.autograd.grad(tw.swiglu(leaf, x), leaf, torch.stack([x, 2 * x]), is_grads_batched=True)
    torch.testing.assert_close(batched[1], 2 * batched[0])


def test_modes_and_the_profiler_see_the_call():
    x, seen = torch.randn(4, 8), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watching():
        tw.swiglu(x, x)
    assert SWIGLU in seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tw.swiglu(x, x)
    assert "tilewright::swiglu" in {event.name for event in profile.events()}


def test_values_that_need_a_conversion_get_it():
    x = torch.randn(4, 32)
    assert torch.equal(tw.rms_norm(x, x[0], 1), tw.rms_norm(x, x[0], 1.0))
    for bad in (2**70, 32.0, "32", None):
        with pytest.raises(RuntimeError, match="block"):
            tw.hadamard(x, bad)


class Allocated(ctypes.Structure):
    _fields_ = [(str(place), ctypes.c_size_t) for place in range(10)]  # glibc's mallinfo2


@pytest.mark.parametrize("way", [tw, torch.ops.tilewright], ids=["direct", "dispatched"])
def test_calls_leak_nothing(way):
    libc, x, index = ctypes.CDLL(None), torch.ones(1, 32), torch.zeros(1, 1, dtype=torch.int64)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = Allocated
    layer = x, index, torch.ones(1, 1), torch.ones(1, 32, 32), torch.ones(1, 32, 16)

    def held_after(calls):
        for _ in range(calls):
            way.mxfp8_quantize(x, torch.float8_e4m3fn, -1, "floor")
            way.moe_experts(*layer, recipe="blockwise")
            way.grouped_matmul([x], [x.T], [x[0, :1]])
            with pytest.raises(RuntimeError):
                way.hadamard(x, 33)
        return getattr(libc.mallinfo2(), "7"), sys.getrefcount(x)

    (before, references), (after, references_after) = held_after(200), held_after(2000)
    assert after - before < 2000 * 16 and references_after == references
