import pytest

from tests.helpers.time_limit import time_limit_fixture

time_limit = time_limit_fixture(seconds=600)


@pytest.fixture(autouse=True)
def built_in_kernels(monkeypatch):
    """Random shapes would each need a kernel compiled."""
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "never")
