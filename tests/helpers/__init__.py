"""Checks of the promises that every operator makes."""

import pytest

pytest.register_assert_rewrite("tests.helpers.accuracy", "tests.helpers.promises")
