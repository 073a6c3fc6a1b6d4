import pytest

from tools.build.settings import parse_architectures, read_settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.0+PTX;9.0a", ["sm_80+PTX", "sm_90a"]),
        ("7.5 9.0 8.6 9.0+PTX", ["sm_86", "sm_90a+PTX"]),
        ("12.0\n12.0\n", ["sm_120"]),
    ],
)
def test_architecture_lists(text, expected):
    assert list(map(str, parse_architectures(text))) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TILEWRIGHT_BACKEND", "gpu"),
        ("TILEWRIGHT_FAMILIES", "gem"),
        ("MAX_JOBS", "0"),
        ("TORCH_CUDA_ARCH_LIST", "90"),
        ("TORCH_CUDA_ARCH_LIST", "7.0"),
    ],
)
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setattr("tools.build.settings.find_nvcc", lambda: "nvcc")
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cuda")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must .* got .*{value}"):
        read_settings()


@pytest.fixture
def installed(monkeypatch):
    """Says which compilers the machine has."""
    for name in ("TILEWRIGHT_BACKEND", "PYTORCH_ROCM_ARCH"):
        monkeypatch.delenv(name, raising=False)

    def install(*compilers):
        for name in ("nvcc", "hipcc"):
            monkeypatch.setattr(
                f"tools.build.settings.find_{name}", lambda name=name: f"/none/{name}" * (name in compilers)
            )

    return install


@pytest.mark.parametrize(
    ("compilers", "backend"), [([], "cpu"), (["hipcc"], "hip"), (["nvcc"], "cuda"), (["nvcc", "hipcc"], "cuda")]
)
def test_the_back_end_follows_the_compilers(installed, compilers, backend):
    installed(*compilers)
    settings = read_settings()
    assert (settings.backend, bool(settings.targets)) == (backend, backend != "cpu")


def test_the_hip_back_end(installed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "hip")
    installed("nvcc")
    with pytest.raises(ValueError, match="hip needs hipcc: put it on PATH or set ROCM_PATH"):
        read_settings()
    installed("nvcc", "hipcc")
    assert read_settings().targets == ["gfx90a", "gfx942", "gfx950", "gfx1100"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx90a:xnack-;gfx942")
    assert read_settings().targets == ["gfx942", "gfx90a:xnack-"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "9.0")
    with pytest.raises(ValueError, match=r"PYTORCH_ROCM_ARCH must hold entries like gfx942, got '9\.0'"):
        read_settings()
