"""from_gguf against the dense transformers model with the same weights."""

import copy

import gguf
import pytest
import torch

from tests.ternary.reference import in_two_bits, random_packed
from tilewright.integrations.gguf import from_gguf
from tilewright.nn import TernaryLinear

from .models import CONTEXT, HEAD_DIM, LAYERS, VOCABULARY, small_model
from .writer import F32, PQ2_0, Q1_0, TQ2_0, stored, write


def everything(name):
    return True


def assert_same_logits(path, dense, device):
    ids = torch.randint(VOCABULARY, (2, 19))
    model = from_gguf(path, device, torch.float32)
    assert type(model) is type(dense) and not model.training
    assert {tensor.device for tensor in [*model.parameters(), *model.buffers()]} == {device}
    torch.testing.assert_close(model(ids.to(device)).logits.cpu(), dense(ids).logits, rtol=0, atol=2e-4)
    return model


@pytest.mark.parametrize("architecture", ["qwen3", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True},
        {"rotated": everything},
        {"rotated": everything, "tied": True},
        {"rotated": lambda name: "attn_k" in name or "ffn_up" in name},
        {"rotated": everything, "dense": lambda name: "attn_q" in name or "ffn_down" in name},
        {"rotated": everything, "dense": everything, "tied": True},
        {"rotated": everything, "dense": lambda name: "attn_k" in name, "attention_bias": True, "mlp_bias": True},
    ],
    ids=["plain", "tied", "rotated", "rotated and tied", "partly rotated", "partly dense", "dense and tied", "biases"],
)
def test_logits(tmp_path, device, architecture, options):
    dense, keys, tensors = small_model(architecture, **options)
    model = assert_same_logits(write(tmp_path / "model.gguf", keys, tensors), dense, device)
    head, embedding = (
        layer.packed if hasattr(layer, "packed") else layer.weight
        for layer in (model.lm_head, model.model.embed_tokens)
    )
    assert (head.data_ptr() == embedding.data_ptr()) == options.get("tied", False)


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"factor": 4.0}),
        ({}, {"type": "none", "factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0},
            {"type": "yarn", "factor": 4.0, "original_context_length": 16, "yarn_beta_fast": 2.0},
        ),
    ],
    ids=["linear", "none", "yarn"],
)
def test_rope_scaling(tmp_path, rope, keys):
    dense, metadata, tensors = small_model("qwen3", rope=rope)
    metadata |= {f"qwen3.rope.scaling.{key}": value for key, value in keys.items()}
    assert_same_logits(write(tmp_path / "model.gguf", metadata, tensors), dense, torch.device("cpu"))


def test_llama_3_frequency_factors(tmp_path, device):
    rope = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    dense, keys, tensors = small_model("llama", rope={"rope_type": "llama3"} | rope)
    factors = 500 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM) / dense.model.rotary_emb.inv_freq
    tensors["rope_freqs.weight"] = stored(F32, factors.shape, factors)
    assert_same_logits(write(tmp_path / "model.gguf", keys, tensors), dense, device)


@pytest.fixture
def rotated(tmp_path):
    dense, keys, tensors = small_model("qwen3", tied=True, rotated=everything)
    return dense, write(tmp_path / "model.gguf", keys, tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_as_the_dense_model(rotated, device, dtype):
    dense, path = rotated
    ids = torch.randint(VOCABULARY, (2, 19))
    exact = dense(ids).logits
    logits = from_gguf(path, device, dtype)(ids.to(device)).logits.cpu()
    assert logits.dtype == dtype
    assert (logits - exact).norm() < 2 * (dense.to(dtype)(ids).logits - exact).norm()


def test_generation_with_a_cache(tmp_path, device):
    dense, keys, tensors = small_model("qwen3", rotated=everything)
    model = from_gguf(write(tmp_path / "model.gguf", keys, tensors), device, torch.float32)
    ids = torch.randint(VOCABULARY, (1, 5))
    assert model.generate(ids.to(device), max_new_tokens=8).tolist() == dense.generate(ids, max_new_tokens=8).tolist()


def test_norms_and_activations_rotate_for_their_readers(rotated):
    model = from_gguf(rotated[1])
    rotating = [name for name, layer in model.named_modules() if isinstance(layer, TernaryLinear) and layer.block]
    assert rotating == [f"model.layers.{index}.self_attn.o_proj" for index in range(LAYERS)] + ["lm_head"]


def test_a_state_dict_moves_between_models_with_other_signs(rotated, tmp_path):
    dense, path = rotated
    model = from_gguf(
        write(tmp_path / "other.gguf", *small_model("qwen3", rotated=everything)[1:]), "cpu", torch.float32
    )
    model.load_state_dict(from_gguf(path, "cpu", torch.float32).state_dict())
    ids = torch.randint(VOCABULARY, (1, 5))
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", ["TQ2_0", "Q1_0"])
@pytest.mark.parametrize("rotated", [everything, lambda name: False], ids=["rotated", "plain"])
def test_state_dicts_from_when_these_types_were_unpacked(tmp_path, kind, rotated):
    """0.1.0 held TQ2_0 as it does float32, and Q1_0 as it does PQ2_0."""
    _, keys, tensors = small_model("llama", tied=True, rotated=rotated)
    before, now = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if kind == "Q1_0" and len(tensor.shape) == 2:
            packed = random_packed(*tensor.shape, "cpu", bits=1)
            before[name], now[name] = (
                stored(PQ2_0, tensor.shape, in_two_bits(packed)),
                stored(Q1_0, tensor.shape, packed),
            )
        elif kind == "TQ2_0" and "attn_output" in name:
            values, tq2_0 = torch.randint(-1, 2, tensor.shape) / 8, gguf.GGMLQuantizationType.TQ2_0
            packed = torch.from_numpy(gguf.quantize(values.numpy(), tq2_0))
            before[name], now[name] = stored(F32, tensor.shape, values + 0.01), stored(TQ2_0, tensor.shape, packed)
    old, new = (from_gguf(write(tmp_path / "a.gguf", keys, each), dtype=torch.float32) for each in (before, now))
    new.load_state_dict(old.state_dict())
    ids = torch.randint(VOCABULARY, (1, 5))
    assert torch.equal(new(ids).logits, old(ids).logits)


def test_keys_with_values_that_change_nothing(tmp_path):
    dense, keys, tensors = small_model("llama")
    neutral = {"attention.sliding_window": CONTEXT, "attention.causal": True, "attention.scale": HEAD_DIM**-0.5}
    neutral |= {"logit_scale": 1.0, "attention.clamp_kqv": 0.0, "vocab_size": VOCABULARY, "expert_used_count": 0}
    keys |= {f"llama.{key}": value for key, value in neutral.items()} | {"general.author": "someone"}
    assert_same_logits(write(tmp_path / "model.gguf", keys, tensors), dense, torch.device("cpu"))


def test_saving_for_from_pretrained_raises(rotated, tmp_path):
    model = from_gguf(rotated[1])
    for part in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(NotImplementedError, match="from_pretrained would replace"):
            part.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("text", "others", "stops"),
    [
        ("<|im_end|>", [], True),
        ("<|eot_id|>", [], True),
        ("<|end|>", [], True),
        ("<|end|>", ["<|return|>", "<|call|>"], False),
        ("<|im_start|>", [], False),
    ],
    ids=str,
)
def test_generation_stops_at_the_end_of_a_turn(tmp_path, text, others, stops):
    dense, keys, tensors = small_model("qwen3")
    ids = torch.randint(VOCABULARY, (1, 5))
    generated = dense.generate(ids, max_new_tokens=8)[0, 5:].tolist()
    unused = [token for token in range(VOCABULARY) if token not in generated]
    texts = {generated[2]: text} | dict(zip(unused[1:], others, strict=False))
    keys["tokenizer.ggml.tokens"] = [texts.get(token, f"word{token}") for token in range(VOCABULARY)]
    keys["tokenizer.ggml.eos_token_id"] = unused[0]
    model = from_gguf(write(tmp_path / "model.gguf", keys, tensors), dtype=torch.float32)
    expected = generated[: generated.index(generated[2]) + 1] if stops else generated
    assert model.generate(ids, max_new_tokens=8)[0, 5:].tolist() == expected


def test_a_bad_dtype(rotated):
    with pytest.raises(ValueError, match=r"dtype must be .*, got torch\.float64"):
        from_gguf(rotated[1], dtype=torch.float64)
