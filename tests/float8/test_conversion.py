"""What a conversion reaches, and what it says."""

import warnings

import pytest
import torch

from tests.helpers.promises import assert_same_bits
from tilewright import moe_experts
from tilewright.nn import Experts, Float8Linear, convert_to_float8, gains_from_float8


def test_it_tells_what_it_reached(caplog):
    model = torch.nn.Sequential(torch.nn.Embedding(48, 16), torch.nn.Linear(16, 16, bias=False))
    with caplog.at_level("INFO", "tilewright"):
        convert_to_float8(model, "current")
    assert caplog.messages == ["convert_to_float8 reached 25% of the weights"]
    with pytest.warns(UserWarning, match="converted nothing.*parameters are in Embedding"):
        convert_to_float8(model[:1], "current")


def test_it_warns_of_narrow_layers_and_the_filter_leaves_them_out():
    def model():
        return torch.nn.Sequential(
            torch.nn.Linear(2048, 1024, device="meta"), torch.nn.Linear(1024, 576, device="meta")
        )

    with pytest.warns(UserWarning, match=r"1 of 2 layers are too narrow.*'1' with 1024 x 576.*gains_from_float8"):
        convert_to_float8(model(), "current")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        converted = convert_to_float8(model(), "current", gains_from_float8)
    assert [isinstance(layer, Float8Linear) for layer in converted] == [True, False]


def test_blockwise_converts_experts(caplog):
    model = torch.nn.ModuleDict({"fit": Experts(3, 32, 16), "odd": Experts(2, 24, 16), "left out": Experts(1, 48, 16)})
    model["dense"] = torch.nn.Linear(48, 48, bias=False)
    assert convert_to_float8(model, "current")["fit"].recipe is None
    seen = []

    def narrow(layer, name):
        seen.append((name, layer.in_features, layer.out_features))
        return layer.in_features < 48

    with caplog.at_level("INFO", "tilewright"):
        convert_to_float8(model, "blockwise", narrow)
    assert seen == [("dense", 48, 48), ("fit", 32, 32), ("left out", 48, 32)]
    assert [model[name].recipe for name in ("fit", "odd", "left out")] == ["blockwise", None, None]
    assert caplog.messages[-1] == "convert_to_float8 reached 60% of the weights"
    routed = torch.randn(9, 32), torch.randint(3, (9, 2)), torch.rand(9, 2)
    assert_same_bits([model["fit"](*routed)], [moe_experts(*routed, *model["fit"].parameters(), recipe="blockwise")])


def test_gathering_keeps_parameters_and_ties_and_stores_plain_tensors():
    model = torch.nn.Sequential(torch.nn.Embedding(16, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    model[2].weight = model[0].weight
    parameters, tokens = list(map(id, model.parameters())), torch.arange(16)
    expected = convert_to_float8(model, "current")(tokens).detach()
    convert_to_float8(model, "current", gather_in_float8=True)
    assert list(map(id, model.parameters())) == parameters
    assert [hasattr(layer.weight, "fsdp_pre_all_gather") for layer in model] == [False, True, False]
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    with torch.no_grad():
        assert_same_bits([model(tokens)], [expected])
    assert type(convert_to_float8(model, "current")[1].weight) is torch.nn.Parameter
    with pytest.raises(ValueError, match="gather_in_float8 needs the recipe delayed or current, got 'rowwise'"):
        convert_to_float8(model, "rowwise", gather_in_float8=True)
