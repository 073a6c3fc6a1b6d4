"""Both kinds of model from a file, against transformers' own with the same weights and against llama.cpp."""

import pytest
import torch

from tests.gguf_files import writer
from tests.gguf_files.models import HEAD_DIM, VOCABULARY, small_model
from tilewright.generation import _decoder, load
from tilewright.integrations.gguf import from_gguf

from .files import WIDTH, hybrid, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def ids():
    return torch.randint(VOCABULARY, [90]).tolist()


def assert_logits(path, device, ids, expected):
    theirs = from_gguf(path, device, torch.float32)(torch.tensor([ids], device=device)).logits[0]
    ours = load(path, device, torch.float32, context=128).logits(ids)
    assert (ours.dtype, ours.device) == (torch.float32, device)
    for logits in (theirs, ours):
        torch.testing.assert_close(logits.cpu(), expected.float(), rtol=0, atol=1e-4)


HYBRIDS = {
    "packed": {},
    "dense and tied": {"packed": False, "tied": True},
    "dense alpha and beta": {"tiny": False},
    "one value head to a key head": {"delta_heads": (2, 2)},
    "one key head": {"delta_heads": (1, 4)},
    "listed layers": {"recurrent": (0, 1, 1)},
    "rotated and tiled": {"rotated": True},
    "rotated and grouped": {"rotated": True, "grouped": True, "tiny": False},
    "rotated, grouped and tied": {"rotated": True, "grouped": True, "tied": True},
    "rotated, grouped and dense": {"rotated": True, "grouped": True, "packed": False},
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_qwen35(path, device, ids, name):
    model = hybrid(**HYBRIDS[name])
    assert_logits(model.write(path), device, ids, model.logits(ids))


@pytest.mark.parametrize("rotated", [False, True])
def test_merged_tensors(path, ids, rotated):
    model = hybrid(rotated=rotated, grouped=True).merged()
    assert {"blk.0.attn_qkv_gate.weight", "blk.3.ssm_beta_alpha.weight"} < set(model.tensors)
    assert_logits(model.write(path), torch.device("cpu"), ids, model.logits(ids))


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"delta_heads": (2, 2)}], ids=str)
def test_qwen35_against_llama_cpp(path, ids, llama_cpp, options):
    model = hybrid(packed=False, **options)
    model.keys |= {"tokenizer.ggml.model": "none", "qwen35.vocab_size": VOCABULARY}
    assert_logits(model.write(path), torch.device("cpu"), ids, llama_cpp.logits(path, ids))


def test_a_layer_that_predicts_further_tokens_is_skipped(path, ids):
    model = hybrid()
    extra = {name.replace("blk.2.", "blk.4."): tensor for name, tensor in model.tensors.items() if "blk.2." in name}
    tensors = model.tensors | extra | {"blk.4.nextn.eh_proj.weight": torch.ones(WIDTH, 2 * WIDTH)}
    keys = model.keys | {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    assert_logits(write(path, keys, tensors), torch.device("cpu"), ids, model.logits(ids))


def test_a_split_model_opens_from_any_part(path, ids):
    model = hybrid(rotated=True)
    model.write(path, split_max_tensors=20)
    parts = sorted(path.parent.glob("model-*-of-00003.gguf"))
    for part in (parts[0], parts[2]):
        assert_logits(part, torch.device("cpu"), ids, model.logits(ids))


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [
        {"tied": True},
        {"rotated": lambda name: True, "tied": True},
        {"rotated": lambda name: "attn_k" in name or "ffn_up" in name},
        {
            "rotated": lambda name: True,
            "dense": lambda name: "attn_k" in name,
            "attention_bias": True,
            "mlp_bias": True,
        },
        {"dense": lambda name: True, "attention_bias": True},
    ],
    ids=["tied", "rotated", "partly rotated", "partly dense", "dense"],
)
def test_llama_and_qwen3(path, device, ids, architecture, options):
    dense, keys, tensors = small_model(architecture, **options)
    assert_logits(writer.write(path, keys, tensors), device, ids, dense.double()(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_fused_qkv(path, ids, architecture):
    dense, keys, tensors = small_model(architecture, rotated=lambda name: True, attention_bias=True)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        tensors[name.replace("attn_q", "attn_qkv")] = parts[0]._replace(
            shape=shape, data=b"".join(part.data for part in parts)
        )
    listed = [name.replace("attn_q.", "attn_qkv.") for name in keys["prism.hadamard.weight_names"]]
    keys["prism.hadamard.weight_names"] = [name for name in listed if name in tensors]
    assert_logits(writer.write(path, keys, tensors), torch.device("cpu"), ids, dense(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0},
            {"type": "yarn", "factor": 4.0, "original_context_length": 16, "yarn_beta_fast": 2.0},
        ),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
            {},
        ),
    ],
    ids=["linear", "yarn", "llama 3"],
)
def test_rope_scaling(path, ids, rope, keys):
    dense, metadata, tensors = small_model("llama", rope=rope)
    if not keys:
        divisors = 500 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM) / dense.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = writer.stored(writer.F32, divisors.shape, divisors)
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    assert_logits(writer.write(path, metadata, tensors), torch.device("cpu"), ids, dense(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("piece", [1, 7, 64])
def test_pieces_agree_with_one_pass(path, device, ids, piece, monkeypatch):
    model = hybrid(rotated=True, grouped=True)
    monkeypatch.setitem(_decoder.PIECE_TOKENS, device.type, piece)
    logits = load(model.write(path), device, torch.float32, context=90).logits(ids)
    torch.testing.assert_close(logits.cpu(), model.logits(ids).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("piece", [1, 50, 2048])
def test_half_precision_is_as_close_as_transformers(path, device, ids, dtype, piece, monkeypatch):
    model = hybrid(rotated=True, grouped=True)
    monkeypatch.setitem(_decoder.PIECE_TOKENS, device.type, piece)
    exact, ours = model.logits(ids), load(model.write(path), device, dtype).logits(ids).cpu()
    theirs = from_gguf(path, device, dtype)(torch.tensor([ids], device=device)).logits[0].cpu()
    model.model.to(dtype)
    assert max((ours - exact).norm(), (theirs - exact).norm()) < 2 * (model.logits(ids) - exact).norm()
