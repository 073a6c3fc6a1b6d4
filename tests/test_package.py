"""The installed package as a whole."""

import doctest
import importlib.metadata
import json
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import tilewright
from tests.helpers.promises import run_python
from tilewright import _info, ops
from tilewright._info import host_module


def test_self_check(tmp_path):
    printed = run_python("-m", "tilewright", cwd=tmp_path)
    assert re.search(r"segment_matmul float32 training +ok", printed)
    assert re.search(r"grouped_matmul float32 forward +ok", printed)
    assert re.search(r"moe_experts forward +ok", printed)
    assert re.search(r"fp8_cast_transpose +ok", printed)
    assert re.search(r"mxfp8_quantize_both +ok", printed)
    assert re.search(r"rms_norm_hadamard float32 +ok", printed)
    assert re.search(r"pq2_linear bfloat16, one token +ok", printed)
    assert re.search(r"attention, causal, training +ok", printed)
    for name in ("linear", "attention_paged", "gated_delta_rule", "causal_conv_silu"):
        assert re.search(rf"^{name}\b.* ok", printed, re.M)
    assert printed.isascii()


def test_info(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_PDL", "0")
    monkeypatch.setenv("HUB_TOKEN", "a secret")
    printed = run_python("-m", "tilewright", "--info", cwd=tmp_path)
    facts = dict(re.split(": +", line, maxsplit=1) for line in printed.splitlines())
    assert facts["tilewright"].startswith(f"{tilewright.__version__}, in ")
    assert facts["back end"].split() == [host_module().backend, *host_module().architectures.split()]
    assert re.search(r"\d\.\d.*; torch 2", facts["built with"])
    assert facts["torch"].startswith(torch.__version__)
    assert ("GPU 0" in facts) == torch.cuda.is_available()
    assert "TILEWRIGHT_PDL=0" in facts["variables"].split()
    assert "secret" not in printed


def test_info_describes_a_gpu(monkeypatch):
    gpu = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(side_effect=[gpu, RuntimeError("old\ndriver")]))
    assert re.search("GPU 0: +NVIDIA H100, sm_90, 132 SMs, 80 GiB\n", _info.report())
    assert re.search("GPU: +unusable: old driver\n", _info.report())


def test_import_is_light():
    program = (
        "import sys, torch, tilewright;"
        "print(torch.cuda.is_initialized(), 'torch._dynamo' in sys.modules, 'tilewright._host' in sys.modules)"
    )
    assert run_python("-c", program).split() == ["False"] * 3


def test_version_matches_the_metadata():
    assert importlib.metadata.version("tilewright") == tilewright.__version__


@pytest.mark.parametrize(
    "module",
    [
        ops.gemm,
        ops.gemm_lists,
        ops.moe,
        ops.moe_routing,
        ops.moe_fp8,
        ops.gather_sum,
        ops.fp8_casts,
        ops.fp8_blockwise,
        ops.fp8_scales,
        ops.mxfp8,
        ops.mxfp8_fused,
        ops.hadamard,
        ops.ternary,
        ops.attention,
        tilewright.nn.experts,
        tilewright.nn.hetero_linear,
        tilewright.nn.float8.linear,
        tilewright.nn.float8.convert,
        tilewright._explain,
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize(
    ("family", "match", "cases", "peer"),
    [
        ("gemm", "aifb/fp32", ["gemm/aifb/fp32/fwd", "gemm/aifb/fp32/train"], "torch.mm loop"),
        ("moe", "small/fwd", [f"moe/{'sweep-' * torch.cuda.is_available()}small/fwd"], "transformers grouped_mm"),
        ("fp8", "fp8/cast_transpose/2048", ["fp8/cast_transpose/2048x2048"], "PyTorch"),
        ("mxfp8", "rows/2048", [f"mxfp8/{'sweep-' * torch.cuda.is_available()}rows/2048x2048"], "PyTorch"),
        (
            "hadamard",
            "[/-]rms_norm/128x",
            [f"hadamard/{'sweep-' * torch.cuda.is_available()}rms_norm/128x5120"],
            "PyTorch",
        ),
        ("ternary", "17408x5120/1$", ["ternary/linear/17408x5120/1"], "torch bf16"),
        ("attention", "causal-2k/bwd", ["attention/causal-2k/bwd"], "torch flash"),
        ("masks", "mla/bwd", ["attention/mla/bwd"], "torch flash"),
        ("pyg", "rgcn/small", ["pyg/rgcn/small"], "PyG"),
        ("float8", "135m|tiny", ["float8/llama-135m", "float8/model-tiny"][: 2 - torch.cuda.is_available()], "bf16"),
    ],
)
def test_benchmark_writes_its_results(pytestconfig, tmp_path, family, match, cases, peer):
    options = ["--match", match, "--rounds", 1, "--out", tmp_path]
    run_python("-m", "benchmarks", family, *options, cwd=pytestconfig.rootpath)
    rows = json.loads((tmp_path / f"{family}.json").read_text())["results"]
    assert [row["case"] for row in rows] == cases
    assert all(row["us"] > 0 and row["peers"][peer] > 0 for row in rows)


class TwoGroups(torch.nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        other = torch.tensor([[[1.0], [10.0]], [[100.0], [1000.0]]])
        return tilewright.segment_matmul(inputs, torch.tensor([0, 2, 3]), other)


def test_a_libtorch_program_runs_a_scripted_module(tmp_path):
    torch.jit.script(TwoGroups()).save(tmp_path / "module.pt")
    root, program = Path(torch.__file__).parent, tmp_path / "run"
    source = Path(__file__).with_name("run_script_module.cpp")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{root}/include", source, "-o", program]
    subprocess.run([*compiler, f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10", "-ldl"], check=True)
    printed = subprocess.check_output([program, tilewright.LIBRARY_PATH, tmp_path / "module.pt"], text=True)
    assert printed.split() == ["10", "32", "5400"]
