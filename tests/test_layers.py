"""Includes and imports point one way, and files stay short."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CSRC, PYTHON = ROOT / "csrc", ROOT / "python"
SOURCES = sorted(path for path in CSRC.rglob("*") if path.is_file())
MODULES = {
    ".".join(path.relative_to(PYTHON).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PYTHON.rglob("*.py"))
}

# A folder may use itself and those of a lower level.
CSRC_LEVELS = {"core": 0, "arch": 1, "tile": 2, "runtime": 2, "gemm": 3, "kernels": 4, "ops": 5, "python": 6}
PYTHON_LEVELS = {"ops": 0, "nn": 1, "integrations": 2, "generation": 3}


def includes(path):
    return re.findall(r'^#include "(.+/.+)"', path.read_text(), re.M)


def imports(module):
    """Of the package's own modules, with those inside functions and those for type checkers."""
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = [name if (name := f"{source}.{alias.name}") in MODULES else source for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from filter(MODULES.__contains__, names)


def test_includes_point_down():
    upward = [
        f"{path.relative_to(CSRC)} includes {name}"
        for path in SOURCES
        for name in includes(path)
        for own, other in [(path.relative_to(CSRC).parts[0], name.split("/")[0])]
        if other != own and CSRC_LEVELS[other] >= CSRC_LEVELS[own]
    ]
    assert not upward


def test_the_kernels_of_a_family_use_no_other_family():
    for path in CSRC.glob("kernels/*/*"):
        used = {name.split("/")[1] for name in includes(path) if name.startswith("kernels/")}
        assert used <= {path.parent.name, "common"}, path


def test_only_the_operators_and_the_cpu_runtime_see_torch():
    users = {path.relative_to(CSRC).as_posix() for path in SOURCES if "#include <torch/" in path.read_text()}
    assert {name for name in users if not name.startswith("ops/")} == {"runtime/cpu.cpp"}


def test_imports_point_down():
    levels = {name: PYTHON_LEVELS.get([*name.split("."), ""][1]) for name in MODULES}
    upward = [
        f"{module} imports {other}"
        for module, level in levels.items()
        if level is not None
        for other in imports(module)
        if levels[other] is None or levels[other] > level
    ]
    assert not upward


@pytest.mark.parametrize(
    "graph",
    [
        {path.relative_to(CSRC).as_posix(): includes(path) for path in SOURCES},
        {module: list(imports(module)) for module in MODULES},
    ],
    ids=["includes", "imports"],
)
def test_there_is_no_circle(graph):
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_no_file_passes_400_lines():
    assert not [path for path in [*SOURCES, *MODULES.values()] if len(path.read_text().splitlines()) > 400]
