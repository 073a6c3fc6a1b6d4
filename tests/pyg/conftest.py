import pytest

from tilewright.integrations import pyg


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    pyg.disable()
