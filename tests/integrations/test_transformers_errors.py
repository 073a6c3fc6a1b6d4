"""What the transformers back end refuses."""

import sys

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, DynamicCache, StaticCache, masking_utils

from tests.integrations.architectures import tiny_model, with_our_attention
from tests.integrations.models import build, cache_argument, packed_positions, padding_mask, random_tokens
from tilewright.integrations.transformers import register

LENGTH = 40
HOLE = padding_mask(LENGTH, [[(10, 12)]])
PACKED = packed_positions([[15, 25]])
BOUNDS = torch.tensor([0, 15, LENGTH])


def refused(feature):
    return pytest.raises(NotImplementedError, match=f"tilewright attention does not support .*{feature}")


@pytest.mark.parametrize(
    ("feature", "name", "inputs"),
    [
        ("4-D tensor", "llama", {"attention_mask": torch.zeros(1, 1, LENGTH, LENGTH)}),
        ("3-D attention_mask", "llama", {"attention_mask": torch.ones(1, LENGTH, LENGTH)}),
        ("output_attentions", "llama", {"output_attentions": True}),
        ("head masks", "llama", {"head_mask": torch.ones(2, 4)}),
        ("sparse attention", "llama", {"indices": torch.zeros(1, LENGTH, 4)}),
        ("padding holes.*sliding window", "mistral", {"attention_mask": HOLE}),
        ("packed position_ids.*holes", "llama", {"attention_mask": HOLE, "position_ids": PACKED}),
        ("cu_seq_lens_q.*padding", "llama", {"attention_mask": HOLE, "cu_seq_lens_q": BOUNDS}),
        (
            "cu_seq_lens_q.*padding",
            "llama",
            {"attention_mask": padding_mask(LENGTH, [[(0, 2)]]), "cu_seq_lens_q": BOUNDS},
        ),
    ],
)
def test_inputs(feature, name, inputs):
    with refused(feature):
        build(name)(input_ids=random_tokens(1, LENGTH), **inputs)


@pytest.mark.parametrize("inputs", [{"position_ids": PACKED}, {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS}])
@pytest.mark.parametrize("static", [False, True])
def test_packing_after_other_keys(inputs, static):
    model = build("llama")
    cache = cache_argument(model, StaticCache(model.config, 64) if static else DynamicCache())
    model(input_ids=random_tokens(1, 5), **cache)
    with refused("with a cache"):
        model(input_ids=random_tokens(1, LENGTH), **inputs, **cache)


@pytest.mark.parametrize("name", ["bart", "deberta-v2", "t5gemma"], ids=["no positions", "own attention", "two stacks"])
def test_packing_in_a_model_that_cannot_keep_sequences_apart(name):
    model, tokens = with_our_attention(tiny_model(name)), random_tokens(1, LENGTH)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    model(input_ids=tokens, position_ids=torch.arange(LENGTH)[None], **inputs)
    with refused("packed position_ids in .*cannot keep the sequences apart"):
        model(input_ids=tokens, position_ids=PACKED, **inputs)


def test_dropout_in_training():
    model, tokens = build("llama", attention_dropout=0.1), random_tokens(1, LENGTH)
    model(tokens)
    with refused("dropout, got 0.1"):
        model.train()(tokens)


def test_chunked_attention():
    model = build("llama4_text", attention_chunk_size=8, head_dim=16, intermediate_size_mlp=64, num_local_experts=2)
    with refused("chunked attention, got attention_chunk_size=8"):
        model(random_tokens(1, LENGTH))


def test_position_bias():
    with refused("position biases"):
        build("t5", auto_class=AutoModel, d_ff=64).encoder(random_tokens(1, LENGTH))


def test_a_model_with_its_own_attention():
    with refused("compute with the attention mask"):
        build("bloom")(random_tokens(1, LENGTH))


@pytest.mark.parametrize("create", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask])
@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda batch, head, query, key: key == 5},
        {"and_mask_function": lambda batch, head, query, key: key != 5},
        {"block_sequence_ids": torch.tensor([[-1] * 20 + [0, 0] + [-1] * 18])},
    ],
    ids=lambda overlay: next(iter(overlay)),
)
def test_mask_overlays(create, overlay):
    with refused("mask overlays"):
        create(build("mistral").config, torch.zeros(1, LENGTH, 1), None, None, **overlay)


def test_a_window_that_the_mask_function_keeps_to_itself():
    function = masking_utils.sliding_window_causal_mask_function(8)
    with refused("mask overlays"):
        AttentionMaskInterface()["tilewright"](batch_size=1, q_length=LENGTH, kv_length=LENGTH, mask_function=function)


def test_a_mask_for_other_keys():
    mask = AttentionMaskInterface()["tilewright"](batch_size=1, q_length=4, kv_length=4)
    query, key = torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 6, 8)
    with pytest.raises(ValueError, match="key must have the 4 tokens of attention_mask, got 6"):
        AttentionInterface()["tilewright"](torch.nn.Module(), query, key, key, mask)


def test_a_missing_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'tilewright\[transformers\]'"):
        register()
