import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch


class LlamaCpp:
    def __init__(self, program):
        self.program = program

    def ask(self, question, path, data, dtype):
        result = subprocess.run([self.program, question, path], input=data, capture_output=True)
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
        return np.frombuffer(result.stdout, dtype).copy()

    def logits(self, path, ids):
        return torch.from_numpy(self.ask("logits", path, np.int32(ids).tobytes(), np.float32)).view(len(ids), -1)

    def tokens(self, path, texts):
        ids = self.ask("tokens", path, "".join(text + "\0" for text in texts).encode(), np.int32)
        return [part[:-1].tolist() for part in np.split(ids, np.flatnonzero(ids < 0) + 1)[:-1]]


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    """The library of the installation whose programs are on PATH, or that LLAMA_CPP_PREFIX names."""
    found = shutil.which("llama-tokenize")
    prefix = os.environ.get("LLAMA_CPP_PREFIX") or (found and Path(found).resolve().parents[1])
    if not prefix:
        pytest.skip("needs llama.cpp: see docs/testing.md")
    program, source = tmp_path_factory.mktemp("llama") / "ask", Path(__file__).with_name("llama_cpp.cpp")
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined", "-lllama", "-lggml"]
    subprocess.run(["c++", f"-I{prefix}/include", source, "-o", program, *libraries], check=True)
    return LlamaCpp(program)
