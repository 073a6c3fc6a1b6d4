"""Refusals, damaged headers, and the time and memory of a load. One capped process opens all the files."""

import gc
import json
import os
import random
import re
import struct
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.promises import assert_same_bits, run_python
from tilewright.integrations.gguf import from_gguf, load

from .models import small_model
from .refusals import LARGE, MATRIX, SIGNS, VECTOR, broken_containers, broken_models, broken_rotations
from .writer import PQ2_0, PTQ1_0, Q1_0, Q2_0, Q8_0, TQ1_0, TQ2_0, Stored, file_bytes, padded, rotation_keys, write

REFUSALS = broken_containers() | broken_rotations()
WEIGHTS = 1 << 26  # 128 MiB in bfloat16, which is all that the capped process has
BIG_TENSORS = {"PQ2_0": (PQ2_0, 34), "Q2_0": (Q2_0, 36), "PTQ1_0": (PTQ1_0, 28), "Q1_0": (Q1_0, 18)}
BIG_TENSORS |= {"TQ1_0": (TQ1_0, 27), "TQ2_0": (TQ2_0, 33)}


def mutations(keys, tensors, count):
    intact, generator = file_bytes(keys, tensors), random.Random(0)
    header_bytes = len(intact) - sum(len(padded(tensor.data)) for tensor in tensors.values())
    for _ in range(count):
        data = bytearray(intact)
        for _ in range(generator.choice([1, 1, 2, 4])):
            extreme = struct.pack("<Q", generator.choice([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]))
            patch = generator.choice([generator.randbytes(1), bytes([generator.randrange(13)]), extreme, extreme[:4]])
            at = generator.randrange(header_bytes)
            data[at : at + len(patch)] = patch
        yield data[: generator.randrange(len(data))] if generator.random() < 0.05 else data


@pytest.fixture(scope="module")
def model_refusals():
    return broken_models()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig, model_refusals):
    folder = tmp_path_factory.mktemp("gguf")
    for name, (data, _) in (REFUSALS | model_refusals).items():
        (folder / name).write_bytes(data)
        if name.startswith("large"):
            os.truncate(folder / name, LARGE)

    for name, (type_id, group_bytes) in BIG_TENSORS.items():
        path = write(folder / name, {}, {"w": Stored(type_id, (WEIGHTS // 4096, 4096), b"")})
        os.truncate(path, path.stat().st_size + WEIGHTS // 128 * group_bytes)
    words = [f"word{index}" for index in range(250_000)]
    write(folder / "vocabulary", {"tokens": words, "merges": words, "token_type": [1] * len(words)}, {})

    _, model_keys, model_tensors = small_model("qwen3", tied=True)
    write(folder / "model intact", model_keys, model_tensors)
    keys = rotation_keys(32, ["b"], [SIGNS[0][:32]]) | {"words": ["x", "yz"]}
    tensors = {"a": MATRIX, "b": Stored(Q8_0, (4, 32), bytes(136)), "c": VECTOR, "d": MATRIX._replace(type_id=Q2_0)}
    tensors |= {"token_embd.weight": MATRIX._replace(type_id=PTQ1_0)}
    for index, data in enumerate(mutations(keys, tensors, 600)):
        (folder / f"mutant {index}").write_bytes(data)
    for index, data in enumerate(mutations(model_keys, model_tensors, 60)):
        (folder / f"model mutant {index}").write_bytes(data)
    return json.loads(run_python("-m", "tests.gguf_files.limited", folder, cwd=pytestconfig.rootpath))


def assert_refused(outcomes, name, pattern):
    path, _, message = (outcomes[name]["error"] or "").partition(": ")
    assert path.endswith(name) and re.search(pattern, message), f"{name}: {outcomes[name]['error']}"
    assert outcomes[name]["seconds"] < 1, name


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_quick_and_names_its_cause(outcomes, name):
    assert_refused(outcomes, name, REFUSALS[name][1])


def test_broken_models_are_refused(outcomes, model_refusals):
    for name, (_, pattern) in model_refusals.items():
        assert_refused(outcomes, name, pattern)


@pytest.mark.parametrize("prefix", ["mutant", "model mutant"])
def test_a_damaged_header_loads_or_is_refused(outcomes, prefix):
    mutants = [outcome for name, outcome in outcomes.items() if name.startswith(prefix)]
    assert {outcome["error"] is None for outcome in mutants} == {True, False}
    assert max(outcome["seconds"] for outcome in mutants) < 1


def test_a_large_vocabulary_loads_quickly(outcomes):
    assert outcomes["vocabulary"]["error"] is None and outcomes["vocabulary"]["seconds"] < 2


@pytest.mark.parametrize("name", BIG_TENSORS)
def test_no_dense_copy_is_made(outcomes, name):
    assert outcomes[name]["error"] is None and outcomes[name]["held"] < WEIGHTS // 128 * 34 + (16 << 20)


def test_the_files_pages_do_not_stay_beside_their_copies(tmp_path):
    tensors = dict.fromkeys(map(str, range(32)), Stored(PQ2_0, (4096, 4096), bytes(4096 * 32 * 34)))
    path = write(tmp_path / "large.gguf", {}, tensors)
    program = """
import sys, tests.gguf_files.limited as limited, tilewright.integrations.gguf._weights
before = limited.status("VmRSS")
limited.load(sys.argv[1])
print(limited.status("VmHWM") - before)"""
    assert int(run_python("-c", program, path, cwd=Path(__file__).parents[2])) < 1.25 * path.stat().st_size


def test_nothing_stays_tied_to_the_file(tmp_path):
    path = write(tmp_path / "model.gguf", *small_model("qwen3", dense=lambda name: "ffn_up" in name)[1:])
    model, (loaded, _), ids = from_gguf(path, dtype=torch.float32), load(path), torch.arange(9)[None]

    def results():
        return [model(ids).logits, *(getattr(each, "packed", each).clone() for each in loaded.values())]

    expected = results()
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()
    for content in (bytes(path.stat().st_size), b""):
        path.write_bytes(content)
        assert_same_bits(results(), expected)


def test_a_missing_package_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "gguf", None)
    for name in [name for name in sys.modules if name.startswith("tilewright.integrations.gguf.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ModuleNotFoundError, match=r"tilewright\[gguf\]"):
        load(tmp_path / "file.gguf")
