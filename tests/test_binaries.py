"""What the compiled files ask of the machine that loads them."""

import re
import subprocess

import pytest

import tilewright
from tilewright._info import host_module

SYSTEM = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+|ld-linux.*"

pytestmark = pytest.mark.skipif(host_module().backend == "hip", reason="the HIP runtime is a shared library")


def dynamic_entries(path, kind):
    printed = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    return re.findall(rf"\({kind}\).*\[(.*)\]", printed)


@pytest.mark.parametrize(
    ("path", "expected"),
    [(tilewright.LIBRARY_PATH, ["libtorch_cpu.so"]), (host_module().__file__, [])],
    ids=["library", "module"],
)
def test_needs_neither_a_toolkit_nor_python(path, expected):
    assert [name for name in dynamic_entries(path, "NEEDED") if not re.fullmatch(SYSTEM, name)] == expected
