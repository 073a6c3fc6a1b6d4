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


def test_without_nvcc_the_back_end_is_the_cpu(monkeypatch):
    monkeypatch.setattr("tools.build.settings.find_nvcc", lambda: None)
    monkeypatch.delenv("TILEWRIGHT_BACKEND", raising=False)
    settings = read_settings()
    assert (settings.backend, settings.architectures) == ("cpu", [])
