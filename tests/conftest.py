import gc
import os

import pytest
import torch

import tilewright
from tilewright._info import host_module


def pytest_configure():
    # For parallel workers, whose idle threads would otherwise spin on each other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on every path; one that takes `gpu`, on every GPU path."""
    gpu_paths = ["cuda", "cuda-portable"]
    for name, paths in (("device", ["cpu", *gpu_paths]), ("gpu", gpu_paths)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, paths, indirect=True)


def pytest_report_header():
    host = host_module()
    return f"tilewright {tilewright.__version__} ({host.backend} {host.architectures}), torch {torch.__version__}"


def select_path(path, monkeypatch):
    if path == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if host_module().backend == "cpu":
        pytest.skip("tilewright was built for the CPU only")
    if path == "cuda-nvrtc" and torch.version.hip:
        pytest.skip("AMD GPUs run the built-in kernels")
    if path == "cuda-portable":
        if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("this GPU runs the portable kernels by default")
        monkeypatch.setenv("TILEWRIGHT_KERNELS", "portable")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def device(request, monkeypatch):
    return select_path(request.param, monkeypatch)


@pytest.fixture
def gpu(request, monkeypatch):
    return select_path(request.param, monkeypatch)


@pytest.fixture
def hopper(monkeypatch):
    """A GPU that runs Hopper's kernels."""
    gpu = select_path("cuda", monkeypatch)
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return gpu


@pytest.fixture(params=["python", "torch.ops", "script"])
def operator(request):
    """Finds an operator by its name, in each way that it can be called."""

    def find(name):
        if request.param == "torch.ops":
            return getattr(torch.ops.tilewright, name)
        function = getattr(tilewright, name)
        return torch.jit.script(function) if request.param == "script" else function

    return find


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "TILEWRIGHT_CACHE_DIR" not in os.environ:
            patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def leave_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
