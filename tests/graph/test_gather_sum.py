import pytest
import torch

from tests.helpers import promises
from tests.helpers.accuracy import assert_matches_formula
from tests.moe.reference import gather_sum_formula
from tilewright import H100, explain, gather_sum

# Around the chunks of 64 entries that long segments are summed from.
LENGTHS = [0, 3, 61, 64, 1, 63, 0, 128, 65, 700, 2, 0]


def random_call(device, dtype, lengths=LENGTHS, rows=50, width=24, before=0, after=0, integers=torch.int64):
    """The entries before and after the segments name no row."""
    ptr = torch.tensor([before, *lengths]).cumsum(0)
    index = torch.cat(
        [torch.full([before], -7), torch.randint(max(rows, 1), [sum(lengths)]), torch.full([after], rows)]
    )
    values, weights = (torch.randn(shape).to(device, dtype) for shape in ((rows, width), len(index)))
    return values, index.to(device, integers), ptr.to(device, integers), weights


def check(values, index, ptr, weights):
    grad = torch.randn(len(ptr) - 1, values.shape[1]).to(values)
    functions = (
        lambda v, w, function=function: [function(v, index, ptr, w)] for function in (gather_sum, gather_sum_formula)
    )
    with promises.poisoned_allocations():
        assert_matches_formula(*functions, [values, weights], [grad])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 7, 128, 1096])
def test_values_and_gradients(device, dtype, width):
    check(*random_call(device, dtype, width=width))
    check(*random_call(device, dtype, width=width, before=70, after=130, integers=torch.int32))


@pytest.mark.parametrize(
    "sizes", [{"lengths": []}, {"lengths": [], "after": 99}, {"lengths": [0, 0], "rows": 0}, {"width": 0}], ids=str
)
def test_empty(device, sizes):
    check(*random_call(device, torch.float32, **sizes))


def test_layouts_and_absent_weights(device):
    values, index, ptr, weights = random_call(device, torch.float32)
    expected = gather_sum(values, index, ptr, torch.ones_like(weights, dtype=torch.bfloat16))
    index, ptr = (tensor.repeat_interleave(2)[::2] for tensor in (index, ptr))
    for view in promises.layouts(values).values():
        promises.assert_same_bits([gather_sum(view, index, ptr)], [expected])
    check(values, index, ptr, promises.layouts(weights)["every other"])


def test_first_and_second_derivatives(device):
    values, index, ptr, weights = random_call(device, torch.float64, [2, 0, 3], 3, 2, before=1, after=1)
    leaves = (values.requires_grad_(), weights.requires_grad_())
    for gradcheck in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert gradcheck(lambda values, weights: gather_sum(values, index, ptr, weights), leaves)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.ones(3)}, r"values must be 2-D \[R, H\], got shape \[3\]"),
        ({"index": torch.ones(2)}, "index must be int32 or int64, got float32"),
        ({"index": torch.tensor([0, 3])}, r"index\[1\] must name one of the 3 rows of values, got 3"),
        ({"ptr": torch.tensor([0, 3])}, r"ptr\[1\] must be within 0..M = 0..2, got 3"),
        ({"ptr": torch.tensor([2, 1])}, r"ptr\[1\] must be at least the entry before it, 2, got 1"),
        ({"ptr": torch.ones(0, dtype=torch.int64)}, "ptr must have one entry more than there are segments"),
        ({"weights": torch.ones(3)}, r"weights must have shape \[M\] = \[2\], got \[3\]"),
        ({"index": torch.zeros(1, dtype=torch.int32).expand(2**31)}, "index must have a length of at most"),
    ],
)
def test_errors(operator, change, message):
    good = {"values": torch.ones(3, 4), "index": torch.tensor([0, 2]), "ptr": torch.tensor([0, 2])}
    with pytest.raises(RuntimeError, match=message):
        operator("gather_sum")(**good | change)


def test_bad_entries_on_a_gpu_spoil_only_their_sums(gpu, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    values, index, ptr, _ = random_call(gpu, torch.float32, [5, 200, 5, 5, 5])
    expected = gather_sum(values, index, ptr)
    index[100], ptr[4] = 2**40, 999
    expected[[1, 3, 4]] = torch.nan
    torch.testing.assert_close(gather_sum(values, index, ptr), expected, equal_nan=True)


def test_explain():
    assert str(explain(gather_sum, *random_call("cpu", torch.float32), gpu=H100)).split() == ["forward:", "gather_sum"]
