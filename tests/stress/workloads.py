"""The property suite's cases as work to stress the library with."""

import pytest
import torch

from tests.properties import catalogue
from tests.properties.paths import Run

every_family = pytest.mark.parametrize("family", catalogue.FAMILIES)


def names_of(family, at_least):
    """As many cases of each of the family's operators."""
    operators = catalogue.FAMILIES[family]
    return [f"{operator}:{seed}" for seed in range(-(-at_least // len(operators))) for operator in operators]


def repeatable(name, **fixed):
    """A case that any device can run, and whose bits repeat."""
    in_half_precision = {"dtype": torch.bfloat16} if name.startswith("attention") else {}
    return catalogue.build(name, **{"deterministic": True, "large": False} | in_half_precision | fixed)[0]


def results_of(case, device):
    return Run.of(case, device.type).results
