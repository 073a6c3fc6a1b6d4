import faulthandler
import sys

import pytest


def time_limit_fixture(seconds):
    """For each test of a folder. A kernel that hangs does so in native code, where only ending the process helps."""

    @pytest.fixture(autouse=True)
    def time_limit():
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
        yield
        faulthandler.cancel_dump_traceback_later()

    return time_limit
