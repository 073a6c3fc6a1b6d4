import pytest
import torch

from tilewright.integrations.transformers import _fallback, register


@pytest.fixture(autouse=True, scope="package")
def registered():
    register()


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """On a busy machine, small models spend most of their time waiting for a second thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def nothing_warned_of_yet(monkeypatch):
    monkeypatch.setattr(_fallback, "_warned", set())
