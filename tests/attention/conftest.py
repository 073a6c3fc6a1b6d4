import faulthandler
import sys

import pytest

TIME_LIMIT_SECONDS = 240


@pytest.fixture(autouse=True)
def time_limit():
    """A wrong ticket hangs in native code, where only ending the process helps."""
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
