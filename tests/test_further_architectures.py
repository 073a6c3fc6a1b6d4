"""Which files CI compiles again for further architectures."""

import pytest

from tools.build.settings import CSRC, parse_architectures
from tools.compile_further_architectures import branches, differs

BUILT = parse_architectures("8.0;9.0a")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("kernels/fp8/rows.cu", [89]),
        ("kernels/ternary/mma_sm80.cu", [100, 120]),
        ("kernels/graph/gather_sum.cu", []),
        ("gemm/cutlass/table_sm80.cu", [100]),
    ],
)
def test_files_that_differ(source, expected):
    further = parse_architectures("8.9;10.0;12.0")
    assert [architecture.number for architecture in further if differs(CSRC / source, architecture, BUILT)] == expected


@pytest.mark.parametrize("text", ["#if __CUDA_ARCH__ < 900", "#if defined(__CUDA_ARCH_FEAT_SM100_ALL)"])
def test_an_unknown_condition_differs_everywhere(text):
    first, second = parse_architectures("10.0;12.0")
    assert branches(text, first) != branches(text, second)
