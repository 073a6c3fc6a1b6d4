"""The example of expert parallelism, under torchrun."""

import os
import re
import subprocess
import sys

import pytest
import torch


@pytest.fixture
def train(pytestconfig, tmp_path):
    def losses(ranks, folder, steps, *options):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}", pytestconfig.rootpath / "examples/train_moe.py", tmp_path / folder]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        result = subprocess.run(
            [*command, f"--steps={steps}", *options], capture_output=True, text=True, env=variables, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", result.stdout)}

    return losses


def test_resumes_on_another_number_of_ranks(train):
    options = ("--device=cpu", "--dtype=float32")
    resumed = train(2, "resumed", 4, *options) | train(4, "resumed", 8, *options)
    assert resumed == pytest.approx(train(1, "alone", 8, *options), abs=2e-3)
    assert list(resumed) == list(range(1, 9)) and resumed[8] < resumed[1] - 0.5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resumes_on_a_gpu(train):
    resumed = train(2, "resumed", 4, "--device=cpu") | train(1, "resumed", 8, "--device=cuda")
    assert resumed == pytest.approx(train(1, "alone", 8, "--device=cuda"), abs=0.05)
