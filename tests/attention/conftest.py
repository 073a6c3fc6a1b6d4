import faulthandler
import sys

import pytest
import torch

from tests.conftest import select_path
from tilewright._explain.plans import host_module

TIME_LIMIT_SECONDS = 240


def served(path, monkeypatch):
    device = select_path(path, monkeypatch)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        if not host_module().use_hopper_kernels(10 * major + minor):
            pytest.skip("attention has Hopper kernels only")
    return device


@pytest.fixture
def device(request, monkeypatch):
    return served(request.param, monkeypatch)


@pytest.fixture
def gpu(request, monkeypatch):
    return served(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def time_limit():
    """A wrong ticket hangs in native code, where only ending the process helps."""
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
