"""Each tensor type against a plain-Python decoder, and the rotation of single tensors."""

import gguf
import numpy as np
import pytest
import torch

from tilewright.integrations.gguf import _dense, _repack, load, read_metadata
from tilewright.nn import TernaryEmbedding, TernaryLinear

from . import reference
from .reference import decode, random_signs, random_ternary, rotation_matrix
from .writer import BF16, F16, F32, PQ2_0, PTQ1_0, Q1_0, Q2_0, Q8_0, TQ1_0, TQ2_0, Stored, rotation_keys, stored, write

EMBEDDING = "token_embd.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.gguf"


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Every conversion then takes several, the last one short."""
    monkeypatch.setattr(_repack, "_SLAB_BLOCKS", 7)
    monkeypatch.setattr(_dense, "_SLAB_WEIGHTS", 1000)


def random_blocks(count, block_bytes, scale_at=0):
    blocks = torch.randint(256, (count, block_bytes), dtype=torch.uint8)
    blocks[:, scale_at : scale_at + 2] = torch.randn(count, 1).half().view(torch.uint8)
    return blocks


def matrix_of(layer, device):
    if isinstance(layer, TernaryEmbedding):
        return layer(torch.arange(layer.num_embeddings, device=device)).double().cpu()
    if isinstance(layer, TernaryLinear):
        return layer(torch.eye(layer.in_features, device=device)).T.double().cpu()
    assert layer.device == device
    return layer.double().cpu()


@pytest.mark.parametrize(
    ("type_id", "weights", "block_bytes", "scale_at", "decoder", "group"),
    [
        (PQ2_0, 128, 34, 0, reference.two_bit_block, 128),
        (Q2_0, 64, 18, 0, reference.two_bit_block, 64),
        (Q2_0, 128, 34, 0, reference.two_bit_block, 128),
        (PTQ1_0, 128, 28, 26, reference.base_three_block, 128),
        (Q1_0, 128, 18, 0, reference.one_bit_block, 128),
    ],
    ids=["PQ2_0", "Q2_0", "older Q2_0", "PTQ1_0", "Q1_0"],
)
def test_ternary_types(path, device, type_id, weights, block_bytes, scale_at, decoder, group):
    tensor = stored(type_id, (33, 384), random_blocks(33 * 384 // weights, block_bytes, scale_at))
    layers, _ = load(write(path, {}, {"w": tensor, EMBEDDING: tensor}), device)
    assert [type(layer) for layer in layers.values()] == [TernaryLinear, TernaryEmbedding]
    for layer in layers.values():
        assert (layer.group, layer.bits) == (group, 1 if type_id == Q1_0 else 2)
        assert torch.equal(matrix_of(layer, device), decode(tensor.data, block_bytes, decoder).view(33, 384))


@pytest.mark.parametrize(("type_id", "block_bytes"), [(TQ1_0, 54), (TQ2_0, 66)])
def test_llama_cpps_ternary_types_stay_packed(path, device, type_id, block_bytes):
    blocks = random_blocks(33 * 2, block_bytes, block_bytes - 2).view(33, -1)
    layer = load(write(path, {}, {"w": stored(type_id, (33, 512), blocks)}), device)[0]["w"]
    assert layer.packed.shape == (33, 4 * 34)
    assert np.array_equal(matrix_of(layer, device), gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType(type_id)))


@pytest.mark.parametrize(("width", "last_differs", "group"), [(256, False, 128), (256, True, 64), (192, False, 64)])
def test_q2_0_halves_that_share_a_scale_are_joined(path, device, width, last_differs, group):
    blocks = random_blocks(20 * width // 64, 18)
    blocks[1::2, :2] = blocks[::2, :2]
    blocks[[0, 3, 4, 5, 6, 9], :2] = 0
    blocks[[6, 9], 1] = 0x80  # a negative zero
    blocks[-1, 0] ^= last_differs
    tensor = stored(Q2_0, (20, width), blocks)
    layer = load(write(path, {}, {"w": tensor}), device)[0]["w"]
    assert layer.group == group
    assert torch.equal(matrix_of(layer, device), decode(tensor.data, 18, reference.two_bit_block).view(20, width))


@pytest.mark.parametrize(("offset", "group"), [(1088, 128), (1152, 64)])
def test_offsets_tell_the_two_meanings_of_type_42(path, offset, group):
    packed, values = random_ternary(32, 128, group)
    tensor = stored(Q2_0, (32, 128), packed)
    layers, _ = load(write(path, {}, {"a": tensor, "b": tensor._replace(offset=offset)}))
    assert [layer.group for layer in layers.values()] == [group, group]
    assert torch.equal(matrix_of(layers["b"], "cpu"), values)


def test_a_tensor_too_small_to_tell_follows_the_others(path):
    packed, values = random_ternary(32, 128)
    tensors = {"small": stored(Q2_0, (1, 128), packed[:1]), "large": stored(Q2_0, (32, 128), packed)}
    assert torch.equal(matrix_of(load(write(path, {}, tensors))[0]["small"], "cpu"), values[:1])


def test_the_known_ptq1_0_block(path, device):
    data = bytes.fromhex("d52b80d5d52b802b" + "80" * 16 + "7f7f0038")
    layer = load(write(path, {}, {"w": Stored(PTQ1_0, (1, 128), data)}), device)[0]["w"]
    assert bytes(layer.packed[0].tolist()) == bytes.fromhex("00389212" + "55" * 30)
    assert matrix_of(layer, device)[0].tolist() == [0.5, -0.5, 0, 0.5, 0.5, -0.5, 0, -0.5] + [0] * 120


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize(
    ("type_id", "dtype"), [(F32, torch.float32), (F16, torch.float16), (BF16, torch.bfloat16), (26, torch.int32)]
)
def test_plain_types_keep_their_dtype(path, device, type_id, dtype, shape):
    values = (100 * torch.randn(shape)).to(dtype)
    loaded = load(write(path, {}, {"w": stored(type_id, shape, values.view(-1).view(torch.uint8))}), device)[0]["w"]
    torch.testing.assert_close(loaded, values.to(device), rtol=0, atol=0)


def test_q8_0(path, device):
    tensor = stored(Q8_0, (3, 11, 96), random_blocks(99, 34))
    loaded = load(write(path, {}, {"w": tensor}), device)[0]["w"]
    expected = decode(tensor.data, 34, reference.eight_bit_block).view(3, 11, 96)
    torch.testing.assert_close(loaded, expected.to(device, torch.float32), rtol=0, atol=0)


def test_a_file_from_the_gguf_package(path):
    blocks, q6_k = random_blocks(10, 210, scale_at=208).view(5, -1).numpy(), gguf.GGMLQuantizationType.Q6_K
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    writer.add_array("words", ["", "caf\xe9", "a b"])
    writer.add_array("scores", [0.5, -2.0])
    writer.add_uint64("large", 2**63)
    writer.add_bool("flag", True)
    writer.add_tensor("k", blocks, raw_dtype=q6_k)
    writer.add_tensor("plain", np.arange(3, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    tensors, metadata = load(path)
    stock = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if "GGUF." not in key}
    assert metadata == read_metadata(path) == stock and len(stock) == 6
    assert np.array_equal(tensors["k"], gguf.dequantize(blocks, q6_k))
    assert tensors["plain"].tolist() == [0, 1, 2]


def test_a_rotated_row_of_ones(path, device):
    ones = Stored(PQ2_0, (1, 128), bytes.fromhex("003c" + "aa" * 32))
    layer = load(write(path, rotation_keys(128, ["w"]), {"w": ones}), device)[0]["w"]
    assert layer(torch.eye(128, device=device)[0]).item() == pytest.approx(11.314, abs=1e-3)
    with pytest.raises(ValueError, match=r"prism\.hadamard\.version must be 1 or 2, got 3"):
        load(write(path.with_name("3.gguf"), rotation_keys(128, ["w"], version=3), {"w": ones}), device)


@pytest.mark.parametrize("type_id", [PQ2_0, F16, Q8_0])
def test_rotation_is_independent_of_type(path, device, type_id):
    data, values = random_ternary(9, 256)
    if type_id == F16:
        data = values.half()
    elif type_id == Q8_0:
        data = random_blocks(9 * 8, 34)
        values = decode(data.numpy().tobytes(), 34, reference.eight_bit_block).view(9, 256)
    signs = [random_signs(128), random_signs(256)]
    tying = {"version": 2, "tied_output": True, "inverse_weight_names": [EMBEDDING]}
    keys = rotation_keys(64, ["blk.0.ssm_out.weight"], signs, gdn_v_grouped=True, **tying)
    tensors = dict.fromkeys(["blk.0.ssm_out.weight", EMBEDDING, "unlisted"], stored(type_id, (9, 256), data))

    layers, _ = load(write(path, keys, tensors), device)
    assert torch.equal(matrix_of(layers.pop("unlisted"), device), values)
    assert set(layers) == {"blk.0.ssm_out.weight", EMBEDDING, "output.weight"}
    for layer in layers.values():
        expected = values @ rotation_matrix(64, signs[1])
        torch.testing.assert_close(matrix_of(layer, device), expected, rtol=0, atol=1e-5 * expected.abs().max())
    head, embedding = (getattr(layers[name], "packed", layers[name]) for name in ("output.weight", EMBEDDING))
    assert head.data_ptr() == embedding.data_ptr()
