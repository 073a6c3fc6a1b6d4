import pytest
import torch

from tests.emulation.build import CHIPS, build
from tests.helpers.promises import poisoned_allocations


@pytest.fixture(scope="session")
def libraries():
    for path in build():
        torch.ops.load_library(path)


@pytest.fixture(params=CHIPS)
def emulated(request, libraries, monkeypatch):
    """The operators of one chip."""
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    with poisoned_allocations():
        yield getattr(torch.ops, request.param)
