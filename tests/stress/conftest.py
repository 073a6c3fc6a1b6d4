import faulthandler
import sys

import pytest

TIME_LIMIT_SECONDS = 600


@pytest.fixture(autouse=True)
def time_limit():
    """A deadlock is in native code, where only ending the process helps."""
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def built_in_kernels(monkeypatch):
    """Random shapes would each need a kernel compiled."""
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "never")
