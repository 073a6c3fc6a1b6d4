import pytest

from tests.conftest import select_path


@pytest.fixture(params=["cpu", "cuda-built-in", "cuda-nvrtc"])
def place(request, monkeypatch):
    """A device, for a test that runs on the CPU, on the built-in kernels and on NVRTC's."""
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "always" if request.param == "cuda-nvrtc" else "never")
    return select_path(request.param, monkeypatch)


@pytest.fixture
def cuda(monkeypatch):
    """A GPU, with the default switches."""
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    return select_path("cuda", monkeypatch)
