import doctest
import io

import pytest
import safetensors.torch
import torch

from tests.gguf_files.reference import random_signs, random_ternary, rotation_matrix
from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import assert_same_bits
from tilewright.nn import TernaryEmbedding, TernaryLinear, ternary

ROWS, WIDTH = 11, 256
LAYOUTS = [(128, None), (64, None), (128, 64), (64, 256)]


def random_weights(group, block, device):
    """The packed bytes, the options that go with them, and the float64 matrix that they act as."""
    packed, matrix = random_ternary(ROWS, WIDTH, group)
    signs = None if block is None else random_signs(WIDTH)
    matrix = matrix if block is None else matrix @ rotation_matrix(block, signs)
    return packed.to(device), {"group": group, "block": block, "signs": signs}, matrix.to(device)


def both_layers(group=128, block=64, device="cpu"):
    packed, options, _ = random_weights(group, block, device)
    linear = TernaryLinear.from_packed(packed, torch.randn(ROWS, device=device), **options)
    return torch.nn.Sequential(TernaryEmbedding.from_packed(packed.flip(0), **options), linear)


def empty_layers(group=128, block=64, device=None):
    options = {"device": device, "group": group, "block": block}
    return torch.nn.Sequential(TernaryEmbedding(ROWS, WIDTH, **options), TernaryLinear(WIDTH, ROWS, **options))


def test_docstring_examples():
    failed, attempted = doctest.testmod(ternary)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize(("group", "block"), LAYOUTS)
def test_linear_and_its_gradients(device, group, block):
    packed, options, matrix = random_weights(group, block, device)
    x, bias = torch.randn(2, 3, WIDTH, device=device, requires_grad=True), torch.randn(ROWS, device=device)
    layer = TernaryLinear.from_packed(packed, bias, **options)
    assert (layer.packed.data_ptr(), layer.bias.data_ptr()) == (packed.data_ptr(), bias.data_ptr())
    out = layer(x)
    magnitude = x.double().abs() @ matrix.abs().T
    assert_error_rule(out, x.double() @ matrix.T + bias, x @ matrix.float().T + bias, magnitude)
    grad = torch.randn_like(out)
    out.backward(grad)
    torch.testing.assert_close(x.grad, (grad.double() @ matrix).float())
    torch.testing.assert_close(layer.bias.grad, grad.sum((0, 1)))


@pytest.mark.parametrize(("group", "block"), LAYOUTS)
def test_embedding(device, group, block):
    packed, options, matrix = random_weights(group, block, device)
    layer, ids = TernaryEmbedding.from_packed(packed, **options), torch.randint(ROWS, (2, 5), device=device)
    assert layer.packed.data_ptr() == packed.data_ptr()
    torch.testing.assert_close(layer(ids), matrix[ids].float())


@pytest.mark.parametrize(("group", "block"), LAYOUTS)
def test_from_dense_recovers_weights_that_are_ternary_once_rotated(device, monkeypatch, group, block):
    monkeypatch.setattr(ternary, "_SLAB_WEIGHTS", 4 * WIDTH)
    packed, options, matrix = random_weights(group, block, device)
    dense = torch.nn.Linear(WIDTH, ROWS, device=device)
    dense.weight.data = matrix.float()
    linear = TernaryLinear.from_dense(dense, **options)
    embedding = TernaryEmbedding.from_dense(torch.nn.Embedding.from_pretrained(matrix.float()), **options)
    assert_same_bits([linear.packed, embedding.packed, linear.bias.data], [packed, packed, dense.bias.data])
    assert linear.bias.data_ptr() != dense.bias.data_ptr()


def test_new_layers_are_zero(device):
    embedding, linear = empty_layers(device=device)
    assert not embedding(torch.arange(ROWS, device=device)).any()
    assert not linear(torch.ones(WIDTH, device=device)).any()
    assert TernaryLinear(WIDTH, ROWS, False).bias is None
    assert TernaryLinear(WIDTH, ROWS, dtype=torch.float16).bias.dtype == torch.float16
    assert TernaryEmbedding(ROWS, WIDTH, dtype=torch.float16)(torch.tensor([0])).dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casts_and_autocast_change_only_the_activations(device, dtype):
    layers, ids = both_layers().to(device), torch.arange(ROWS, device=device)
    packed, expected = layers[1].packed.clone(), layers(ids)
    with torch.autocast(device.type, dtype):
        results = [layers(ids)]
    results.append(layers.to(dtype)(ids))
    assert torch.equal(layers[1].packed, packed) and layers[1].signs.dtype == torch.int8
    for result in results:
        torch.testing.assert_close(result, expected.to(dtype), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
@pytest.mark.parametrize(("group", "block"), LAYOUTS)
def test_state_dicts_round_trip(device, how, group, block):
    source, ids = both_layers(group, block, device), torch.arange(ROWS, device=device)
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    target = empty_layers(group, block, device if how == "copy" else "meta")
    if how == "to_empty":
        target.to_empty(device=device)
    target.load_state_dict(state, assign=how == "assign")
    assert_same_bits([target.to(device)(ids).data], [source(ids).data])


def test_the_stored_format():
    state = both_layers().state_dict()
    assert {key: (value.dtype, list(value.shape)) for key, value in state.items()} == {
        "0.packed": (torch.uint8, [ROWS, 68]),
        "0.signs": (torch.int8, [WIDTH]),
        "0.layout": (torch.int64, [2]),
        "0.dtype_marker": (torch.float32, [0]),
        "1.packed": (torch.uint8, [ROWS, 68]),
        "1.signs": (torch.int8, [WIDTH]),
        "1.layout": (torch.int64, [2]),
        "1.bias": (torch.float32, [ROWS]),
    }
    assert state["1.layout"].tolist() == [128, 64]


@pytest.mark.parametrize(
    ("saved", "loading"),
    [((128, 64), (128, 128)), ((128, 64), (128, None)), ((128, None), (128, 64)), ((64, 64), (128, 64))],
)
def test_another_layout_is_refused_even_when_not_strict(saved, loading):
    target = empty_layers(*loading)
    with pytest.raises(RuntimeError, match=rf"0\.layout.*\[{loading[0]}, {loading[1] or 0}\], got \[{saved[0]}, "):
        target.load_state_dict(both_layers(*saved).state_dict(), strict=False)
    assert not target[0].packed.any()


@pytest.mark.parametrize("how", ["script", "compile", "export"])
@pytest.mark.parametrize(("group", "block"), [(64, None), (128, 64)])
def test_graphs(device, how, group, block):
    layers, ids, file = both_layers(group, block, device), torch.arange(ROWS, device=device), io.BytesIO()
    if block is None:
        layers[1].bias = None
    if how == "script":
        torch.jit.save(torch.jit.script(layers), file)
        graph = torch.jit.load(io.BytesIO(file.getvalue()))
    elif how == "export":
        graph = torch.export.export(layers, (ids,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    else:
        torch.compiler.reset()
        graph = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for some in (ids, ids[:4]):
        assert_same_bits([graph(some).data], [layers(some).data])


PACKED = torch.zeros(2, 34, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TernaryLinear(100, 2), "multiple of group 128 values, got 100"),
        (lambda: TernaryEmbedding(2, 128, group=32), "group must be 128 or 64, got 32"),
        (lambda: TernaryLinear(384, 2, block=96), "block must be a power of two from 32 to 8192, got 96"),
        (lambda: TernaryLinear(384, 2, block=256), "multiple of block 256, up to 32768, got 384"),
        (lambda: TernaryLinear.from_packed(PACKED.float()), "packed must be a uint8 matrix .*got torch.float32"),
        (lambda: TernaryLinear.from_packed(PACKED, group=64), r"18 bytes .*shape \[2, 34\]"),
        (lambda: TernaryLinear.from_packed(PACKED, torch.ones(3)), r"bias must have shape \[2\], got \[3\]"),
        (lambda: TernaryLinear.from_packed(PACKED, signs=torch.ones(128)), "signs need a block"),
        (lambda: TernaryLinear.from_packed(PACKED, block=64, signs=torch.ones(64)), r"shape \[128\], got \[64\]"),
        (lambda: TernaryEmbedding.from_packed(PACKED, block=64, signs=torch.full([128], 1.5)), "or -1, got 1.5"),
        (lambda: TernaryEmbedding.from_dense(torch.nn.Embedding(2, 128, max_norm=1.0)), "max_norm must be None"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("kind", [TernaryLinear, TernaryEmbedding])
def test_a_scripted_layer_does_not_run_with_another_block(device, kind):
    layer = torch.jit.script(kind(128, 128, device=device, block=64))
    x = torch.ones(128, device=device, dtype=torch.float32 if kind is TernaryLinear else torch.long)
    assert not layer(x).any()
    layer.load_state_dict(kind(128, 128, block=128).state_dict())
    if device.type == "cuda":
        assert layer(x).isnan().all()
    else:
        with pytest.raises(torch.jit.Error, match="layout must have this module's block 64, got 128"):
            layer(x)
