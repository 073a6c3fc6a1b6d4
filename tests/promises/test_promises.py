"""What every operator promises, over one table of them."""

from functools import partial

import pytest
import torch
from torch._export.serde import schema
from torch.utils._pytree import tree_leaves

from tests.helpers import promises
from tests.helpers.operators import Operators

from .casts import FP8, MXFP8
from .gemms import ATTENTION, GEMM, MOE
from .rows import DELTA, GRAPH, HADAMARD, TERNARY

FAMILIES = {
    "gemm": GEMM,
    "moe": MOE,
    "graph": GRAPH,
    "fp8": FP8,
    "mxfp8": MXFP8,
    "hadamard": HADAMARD,
    "ternary": TERNARY,
    "attention": ATTENTION,
    "delta": DELTA,
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
every_busy_size = pytest.mark.parametrize(
    ("family", "size"),
    [pytest.param(family, size, id=f"{name}-{size}") for name, family in FAMILIES.items() for size in family.busy],
)


def test_the_table_has_every_operator():
    names = {
        name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("tilewright::")
    }
    public = {name for name in names if not name.startswith("_")}
    assert public <= {name for family in FAMILIES.values() for name, _ in family.opcheck("cpu")}
    with Operators() as called:
        for family in FAMILIES.values():
            family.run(family.arguments("cpu", *family.small[0]))
    # An operator that returns another's first result, or that allocates for its `_out` form, is served by that other.
    served = {"attention", "attention_varlen", "attention_paged", "moe_experts", "fp8_multi_cast_transpose"}
    assert public - served <= called.names


@every_family
def test_opcheck(device, family):
    for name, args in family.opcheck(device):
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in tensors):  # it crashes on FP8
            checks.append("test_schema")
        torch.library.opcheck(getattr(torch.ops.tilewright, name), args, test_utils=checks)


@every_family
@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, family, kind, tmp_path):
    args = family.arguments(device, *family.small[0])
    if kind == "export" and family is MXFP8 and not hasattr(schema.ScalarType, "FLOAT8E8M0FNU"):
        # This torch cannot save float8_e8m0fnu in an exported program.
        promises.assert_same_bits(torch.export.export(family.module(), args).module()(*args), family.run(args))
    else:
        promises.assert_survives_saving(kind, family.module(), args, tmp_path)


@every_family
def test_compiles_once_for_any_size(device, family):
    torch.compiler.reset()
    compiled = torch.compile(family.module(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in family.small:
            args = family.arguments(device, *size)
            actual, expected = family.run(args, compiled), family.run(args)
            results = len(expected) - len(family.differentiable)
            promises.assert_same_bits(actual[:results], expected[:results])
            # The compiler adds up the gradients of an argument's uses in another order.
            for ours, eager in zip(actual[results:], expected[results:], strict=True):
                assert (ours - eager).norm() <= 4 * torch.finfo(eager.dtype).eps * eager.norm()


@pytest.mark.parametrize("family", [FP8, MXFP8], ids=["fp8", "mxfp8"])
def test_casts_have_no_gradient(device, family):
    x, *others = family.arguments(device, *family.small[0])
    assert not any(result.requires_grad for result in family.module()(x.requires_grad_(), *others))


def assert_repeats_and_leaves_inputs_alone(family, size, device):
    args = family.arguments(device, *size)
    before = [tensor.clone() for tensor in args]
    promises.assert_reproducible(partial(family.run, args), device)
    promises.assert_same_bits(args, before)


@every_family
def test_the_same_bits_on_the_cpu(family):
    assert_repeats_and_leaves_inputs_alone(family, family.modest, torch.device("cpu"))
    if family.any_threads:
        promises.assert_independent_of_threads(partial(family.module(), *family.arguments("cpu", *family.modest)))


@every_busy_size
def test_the_same_bits_on_a_gpu(gpu, family, size):
    assert_repeats_and_leaves_inputs_alone(family, size, gpu)


@every_busy_size
def test_streams_and_graphs(gpu, family, size, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    args = family.arguments(gpu, *size)
    run, change = partial(family.run, args), partial(family.change, *args)
    promises.assert_follows_current_stream(run, change)
    promises.assert_replays_in_graph(run, change)
    promises.assert_never_waits(run)
