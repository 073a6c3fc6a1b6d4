from tests.helpers.time_limit import time_limit_fixture

time_limit = time_limit_fixture(seconds=240)
