"""A program written against any release keeps working."""

import json

import pytest

from .breaks import breaks
from .interface import SECTIONS
from .releases import name_of, recorded


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("path", recorded("interface.json"), ids=name_of)
def test_nothing_released_is_broken(path, section):
    released = json.loads(path.read_text())[section]
    assert released
    found = breaks(section, released, SECTIONS[section]())
    assert not found, "\n".join(found)


SIGNATURE = "(x, eps=0.5, *, out=None)"
SCHEMA = "t::f(Tensor x, SymInt n, int dim=-1) -> Tensor"


@pytest.mark.parametrize(
    ("section", "old", "new"),
    [
        ("signatures", SIGNATURE, "(x, eps=0.5, bias=None, *, out=None, fast=False)"),
        ("signatures", SIGNATURE, "(x=None, eps=0.5, out=None)"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n, int dim=-1, Tensor? bias=None) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n, int dim=-1, *, int[] block=[1, 128]) -> Tensor"),
        ("flags", ["--info"], ["--all", "--info"]),
        ("variables", ["auto", "never"], ["auto", "always", "never"]),
    ],
)
def test_an_addition_is_allowed(section, old, new):
    assert not breaks(section, {"name": old}, {"name": new, "another": new})


@pytest.mark.parametrize(
    ("section", "old", "new"),
    [
        ("signatures", SIGNATURE, "(input, eps=0.5, *, out=None)"),
        ("signatures", SIGNATURE, "(x, eps=0.25, *, out=None)"),
        ("signatures", SIGNATURE, "(x, eps, *, out=None)"),
        ("signatures", SIGNATURE, "(x, bias=None, eps=0.5, *, out=None)"),
        ("signatures", SIGNATURE, "(x, *, eps=0.5, out=None)"),
        ("signatures", SIGNATURE, "(x, /, eps=0.5, *, out=None)"),
        ("signatures", SIGNATURE, "(x, eps=0.5, *, out=None, fast)"),
        ("signatures", SIGNATURE, "(x, eps=0.5)"),
        ("signatures", "(op, *args)", "(op, gpu=None, *args)"),
        ("signatures", "(op, **kwargs)", "(op)"),
        ("schemas", SCHEMA, "t::f(Tensor input, SymInt n, int dim=-1) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n, int dim=0) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, int n, int dim=-1) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n, int dim=-1, *, Tensor bias) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor(a!) x, SymInt n, int dim=-1) -> Tensor"),
        ("schemas", SCHEMA, "t::f(Tensor x, SymInt n, int dim=-1) -> (Tensor, Tensor)"),
        ("types", ["Linear", "Module"], ["Module"]),
        ("flags", ["--info"], ["--report"]),
        ("variables", ["auto", "never"], ["auto"]),
        ("variables", ["auto", "never"], ["never", "auto"]),
    ],
)
def test_a_break_is_reported(section, old, new):
    assert breaks(section, {"name": old}, {"name": new}) == [f"name was {old}, and is {new}"]


def test_a_removal_is_reported():
    assert breaks("signatures", {"name": "()"}, {}) == ["name was (), and is gone"]
