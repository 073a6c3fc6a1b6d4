"""Converting, saving, copying and moving a model."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from accelerate.hooks import attach_align_device_hook, remove_hook_from_module

from tests.float8.reference import batch_of, every_recipe, gradients, model_of, plain_model, train
from tests.helpers.promises import assert_same_bits
from tilewright.nn import Float8Linear, convert_to_float8


def test_conversion_keeps_parameters_ties_and_hooks():
    shared, attention = torch.nn.Linear(8, 8), torch.nn.MultiheadAttention(8, 2)
    model = torch.nn.ModuleDict({"a": shared, "b": shared, "head": torch.nn.Linear(8, 8), "attention": attention})
    shared.register_forward_hook(lambda *args: "hooked")
    parameters = list(map(id, model.parameters()))
    assert convert_to_float8(model, "delayed", lambda layer, name: name != "head") is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, Float8Linear)] == ["a"]
    assert list(map(id, model.parameters())) == parameters and model["b"](torch.ones(8)) == "hooked"
    assert not list(convert_to_float8(shared, "rowwise").buffers()) and "recipe='rowwise'" in repr(shared)


@every_recipe
@pytest.mark.parametrize("hooks", ["attached", "offloading", "removed"])
def test_conversion_after_accelerate_has_hooked_the_layers(device, recipe, hooks):
    model, x = plain_model(device), batch_of(0, device)
    attach_align_device_hook(model, device, offload=hooks == "offloading", weights_map=dict(model.state_dict()))
    if hooks == "removed":
        remove_hook_from_module(model, recurse=True)
    with torch.no_grad():
        assert_same_bits([convert_to_float8(model, recipe)(x)], [model_of(recipe, device)(x)])


def test_a_forward_that_cannot_be_converted_is_refused():
    model = plain_model()
    model[2].forward = lambda x, forward=model[2].forward: forward(x)
    with pytest.raises(ValueError, match="layer '2' must have its class's forward, got <function"):
        convert_to_float8(model, "current")
    assert repr(model) == repr(plain_model())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fp8"}, "recipe must be one of delayed, current, rowwise, blockwise, mxfp8, got 'fp8'"),
        ({"history_length": 0}, "history_length must be a positive integer, got 0"),
        ({"margin": 0.5}, "margin must be an integer within -100..100, got 0.5"),
        ({"process_group": 0}, "process_group must be None or a ProcessGroup .* got 0"),
        ({"filter": lambda layer, name: name == "0" or int("late")}, "late"),
    ],
)
def test_a_refused_conversion_changes_nothing(options, message):
    model = plain_model()
    with pytest.raises((ValueError, TypeError), match=message):
        convert_to_float8(model, **{"recipe": "delayed", **options})
    assert repr(model) == repr(plain_model())


@every_recipe
@pytest.mark.parametrize("saved_after", [0, 1, 5])
def test_a_resumed_run_has_the_same_bits(device, recipe, saved_after):
    model, resumed, file = model_of(recipe, device), model_of(recipe, device), io.BytesIO()
    train(model, range(saved_after), device)
    torch.save(model.state_dict(), file)
    train(resumed, range(20, 22), device)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(train(resumed, range(5, 9), device), train(model, range(5, 9), device))


def test_a_plain_checkpoint_starts_the_history_again(device):
    model = model_of("delayed", device)
    train(model, range(3), device)
    model.load_state_dict(plain_model().state_dict())
    assert_same_bits(train(model, range(2), device), train(model_of("delayed", device), range(2), device))


def test_half_a_history_is_refused():
    model = model_of("delayed")
    with pytest.raises(RuntimeError, match=r'Missing key.*"2.scale"'):
        model.load_state_dict({key: value for key, value in model.state_dict().items() if key != "2.scale"})


@every_recipe
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_goes_its_own_way(device, recipe, copied):
    model = model_of(recipe, device)
    before = train(model, range(2), device)
    after = train(copied(model), range(2, 5), device)
    assert_same_bits(list(model.state_dict().values()), before)
    assert_same_bits(train(model, range(2, 5), device), after)


def test_a_layer_neither_copies_nor_holds_the_others():
    model = model_of("delayed")
    train(model, range(2))
    assert len(pickle.dumps(model[0])) < 0.4 * len(pickle.dumps(model))
    kept, other = model[0], weakref.ref(model[2])
    gc.disable()
    try:
        del model
        assert other() is None
    finally:
        gc.enable()
    kept(batch_of(0)).sum().backward()
    assert kept.amax_history[0].count_nonzero() == 3


@every_recipe
def test_moving_keeps_the_state_in_float32(device, recipe):
    model = model_of(recipe)
    train(model, range(2))
    before = [buffer.to(device) for buffer in model.buffers()]
    model[0](batch_of(0), is_first_microbatch=True)
    model.to(device).to(torch.bfloat16)
    assert_same_bits(list(model.buffers()), before)
    assert model[0](batch_of(0, device).bfloat16(), is_first_microbatch=False).device == device
    assert all(tensor.dtype == torch.bfloat16 for tensor in gradients(model, batch_of(0, device).bfloat16()))


@every_recipe
@pytest.mark.parametrize("way", ["to_empty", "to_empty, own initialisation", "assign", "assign plain"])
def test_creation_on_the_meta_device(device, recipe, way):
    expected = model_of(recipe, device)
    with torch.device("meta"):
        model = model_of(recipe, "meta")
        assert model(torch.empty(5, 32)).shape == (5, 32)
    if "to_empty" in way:
        model.to_empty(device=device)
    if "own" in way:
        for parameter, values in zip(model.parameters(), expected.parameters(), strict=True):
            parameter.data.copy_(values)
    else:
        source = plain_model(device) if "plain" in way else model_of(recipe, device)
        model.load_state_dict(source.state_dict(), assign="assign" in way)
    assert_same_bits(train(model, range(2), device), train(expected, range(2), device))
