"""What any release stored opens whole, and gives the results that it gave then."""

import json
import re
import zipfile

import pytest
import torch

import tilewright
from tests.helpers.promises import assert_same_bits

from .releases import name_of, recorded


def assert_same_results(actual, expected):
    """Sums may be added in another order on another processor; casts and indices are exact."""
    for ours, stored in zip(actual, expected, strict=True):
        if stored.dtype == torch.float32:
            torch.testing.assert_close(ours, stored)
        else:
            assert_same_bits([ours], [stored])


def assert_repeats_its_call(module, folder):
    call = torch.load(folder / "call.pt")
    assert_same_results(module(*call["inputs"]), call["results"])


def cases_in(name):
    return [
        pytest.param(case, id=f"{path.parent.name}/{title}")
        for path in recorded(name)
        for title, case in torch.load(path).items()
    ]


def text_of(path):
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(map(archive.read, archive.namelist())).decode("latin-1")


@pytest.mark.parametrize("path", recorded("*/script.pt"), ids=name_of)
def test_torchscript_files(path):
    module = torch.jit.load(path)
    for _ in range(3):  # the later calls run an optimised graph
        assert_repeats_its_call(module, path.parent)


@pytest.mark.parametrize("path", recorded("*/*.pt2"), ids=name_of)
def test_export_files(path):
    if path.parent.name == "mxfp8" and torch.__version__ < "2.13":
        pytest.skip("this torch's file format lacks float8_e8m0fnu")
    assert_repeats_its_call(torch.export.load(path).module(), path.parent)


@pytest.mark.parametrize("case", cases_in("state_dicts.pt"))
def test_state_dicts(case):
    layer = getattr(tilewright.nn, case["layer"])(**case["options"])
    layer.load_state_dict(case["state"], strict=True)
    loaded = layer.state_dict()
    assert_same_bits([loaded[name] for name in case["state"]], case["state"].values())
    assert_same_results([layer(*case["inputs"])], [case["result"]])


@pytest.mark.parametrize("case", cases_in("packed_weights.pt"))
def test_packed_weights(case):
    assert_same_bits([getattr(tilewright, case["function"])(*case["packed"], **case["options"])], [case["result"]])


@pytest.mark.parametrize("path", recorded("interface.json"), ids=name_of)
def test_the_files_cover_the_release(path):
    interface = json.loads(path.read_text())
    promised = set(interface["schemas"])

    def operators_in(pattern):
        return {
            name for file in path.parent.glob(pattern) for name in re.findall(r"ops\.tilewright\.(\w+)", text_of(file))
        }

    assert operators_in("*/script.pt") == promised
    assert operators_in("*/*.pt2") == promised
    layers = {bases[0] for bases in interface["types"].values() if "Module" in bases}
    assert {case["layer"] for case in torch.load(path.with_name("state_dicts.pt")).values()} == layers


def test_no_file_holds_the_path_of_a_source():
    assert [
        name_of(path) for path in recorded("**/*.pt*") if re.search(r"(?<![\w/])/[\w/.-]+\.py", text_of(path))
    ] == []
