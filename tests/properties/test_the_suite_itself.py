"""Planted faults, which the suite must find and survive."""

import itertools
import re
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tests.properties import catalogue

segment_matmul, fp8_cast, swiglu = tw.segment_matmul, tw.fp8_cast, tw.swiglu


def drops_the_last_term(inputs, ptr, other, *rest):
    return segment_matmul(inputs[:, :-1], ptr, other[:, :-1], *rest)


def sums_in_bfloat16(inputs, ptr, other, bias, tf32):
    out = segment_matmul(inputs, ptr, other, bias, tf32)
    return out + (out.bfloat16().to(out.dtype) - out).detach()


def ignores_strides(x, *rest):
    return fp8_cast(x.as_strided(x.shape, x.contiguous().stride()) if all(x.stride()) else x, *rest)


def writes_to_its_input(x, *rest):
    result = fp8_cast(x, *rest)
    x.as_strided([min(x.numel(), 1)], [1]).fill_(0.3)
    return result


def writes_before_its_output(*args):
    out = fp8_cast(*args)
    if out.storage_offset():
        out.as_strided([1], [1], out.storage_offset() - 1).zero_()
    return out


def leaves_an_element_unwritten(gate, up):
    out = torch.empty(gate.shape, dtype=gate.dtype)
    out.view(-1)[:-1] = swiglu(gate, up).view(-1)[:-1]
    return out


def hides_nan(gate, up):
    return swiglu(gate, up).nan_to_num()


def has_a_wrong_gradient(gate, up):
    return swiglu(gate, up + (up - up.detach()) / 50)


def varies(gate, up, signs=itertools.cycle([0.0, -0.0])):  # noqa: B008
    return swiglu(gate, up) + next(signs)


@pytest.mark.parametrize(
    ("operator_name", "faulty", "message"),
    [
        ("segment_matmul", drops_the_last_term, "result 0: error .* is over the bound"),
        ("segment_matmul", sums_in_bfloat16, "result 0: error .* is over the bound"),
        ("fp8_cast", ignores_strides, "result 0: .* elements differ"),
        ("fp8_cast", writes_to_its_input, "wrote to"),
        ("fp8_cast", writes_before_its_output, "wrote beside"),
        ("swiglu", leaves_an_element_unwritten, "result 0: got nan for"),
        ("swiglu", hides_nan, "result 0: got 0.0 for nan"),
        ("swiglu", has_a_wrong_gradient, "result [12]: error .* is over the bound"),
        ("swiglu", varies, "result 0: the bits differ between two runs"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_found(monkeypatch, operator_name, faulty, message):
    monkeypatch.setattr(tw, operator_name, faulty)
    failures = (catalogue.report(f"{operator_name}:{seed}", ["cpu"])[1] for seed in range(30))
    assert any(re.search(message, failure or "") for failure in failures)


WITH_A_CRASH_AND_A_HANG = """
import os, sys, time
from tests.properties import __main__, catalogue
report = catalogue.report
faults = {"fp8_amax:2": os.abort, "fp8_amax:5": lambda: time.sleep(600)}
catalogue.report = lambda name, paths: faults[name]() if name in faults else report(name, ["cpu"])
sys.exit(__main__.main())
"""


def test_a_long_run_survives_a_crash_and_a_hang(pytestconfig):
    options = ["--match", "^fp8_amax", "--cases", "20", "--jobs", "2", "--patience", "4"]
    command = [sys.executable, "-c", WITH_A_CRASH_AND_A_HANG, *options]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert run.returncode == 1
    assert "--replay fp8_amax:2\n    the process ended with status -6" in run.stdout
    assert "--replay fp8_amax:5\n    no result after 4 s" in run.stdout
    assert re.search(r"20 of 20 cases ran in \d+ s, and 2 failed", run.stdout)
