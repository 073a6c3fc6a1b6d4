"""The first cases of every operator. `python -m tests.properties` runs as many as asked."""

import pytest

import tilewright
from tests.properties import catalogue
from tests.properties.paths import available_paths

CASES = 25


@pytest.mark.parametrize("operator_name", catalogue.BUILDERS)
def test_properties(operator_name):
    names = [f"{operator_name}:{seed}" for seed in range(CASES * catalogue.WEIGHTS.get(operator_name, 1))]
    failures = [failure for name in names if (failure := catalogue.report(name, available_paths())[1])]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_every_operator_has_cases():
    public = {
        name
        for name in tilewright.__all__
        if getattr(getattr(tilewright, name), "__module__", "").startswith("tilewright.ops.")
    } - {"batch_invariant", "is_batch_invariant"}
    assert {name for name in catalogue.BUILDERS if not name.startswith("_")} == public
