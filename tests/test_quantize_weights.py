import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.promises import run_python


@pytest.fixture
def script(pytestconfig):
    return pytestconfig.rootpath / "examples/quantize_weights.py"


def test_finer_scales_serve_uneven_weights(script, tmp_path):
    uneven = 1e-7 * torch.randn(256, 256)
    uneven[0, 0] = 1e-1
    save_file({"even": torch.randn(200, 300).bfloat16(), "bias": torch.ones(5)}, tmp_path / "1.safetensors")
    others = {"uneven": uneven, "zero\n": torch.zeros(2, 4, 4).half(), "ids": torch.ones(3, 3).long()}
    save_file(others, tmp_path / "2.safetensors")
    header, *lines = (line.split(maxsplit=5) for line in run_python(script, tmp_path).splitlines())
    errors = {name: [float(cell.removesuffix("%")) for cell in cells] for *cells, name in lines}

    assert header == ["unscaled", "tensor", "128x128", "row", "1x128", "layer"]
    assert set(errors) == {"even", "uneven", r"zero\n", "mean of 3 layers"}
    assert errors["even"] == pytest.approx([2.65] * 5, abs=0.15)  # three bits of mantissa
    assert errors["uneven"] == sorted(errors["uneven"], reverse=True) and errors["uneven"][0] > 1 > errors["uneven"][1]
    assert errors[r"zero\n"] == [0] * 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.safetensors", "no such file or folder"),
        ("cut.safetensors", "cannot read"),
        ("pointer.safetensors", "is a Git LFS pointer"),
        ("indexed", "lacks 1 of its files, such as b.safetensors"),
        ("numbered", "lacks 2 of its files, such as model-00001-of-00003.safetensors"),
        ("empty", "has no bfloat16"),
    ],
)
def test_a_bad_path_is_named(script, tmp_path, name, message):
    (tmp_path / "cut.safetensors").write_bytes(bytes(5))
    (tmp_path / "pointer.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    for folder in ("empty", "indexed", "numbered"):
        (tmp_path / folder).mkdir()
    for file in ("indexed/a.safetensors", "numbered/model-00002-of-00003.safetensors"):
        save_file({"w": torch.ones(2, 2)}, tmp_path / file)
    index = '{"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}'
    (tmp_path / "indexed/model.safetensors.index.json").write_text(index)
    result = subprocess.run([sys.executable, script, tmp_path / name], capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and name in result.stderr
    assert "Traceback" not in result.stderr and not result.stdout
