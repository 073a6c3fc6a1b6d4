import pytest

from tilewright.integrations.transformers import register


@pytest.fixture(autouse=True, scope="package")
def registered():
    register()
