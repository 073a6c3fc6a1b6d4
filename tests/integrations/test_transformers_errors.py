"""What the transformers back end refuses."""

import sys

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, StaticCache

from tests.integrations.architectures import tiny_model, with_our_attention
from tests.integrations.models import build, cache_argument, packed_positions, random_tokens
from tilewright.integrations.transformers import register

LENGTH = 40
PACKED = packed_positions([[15, 25]])
BOUNDS = torch.tensor([0, 15, LENGTH])


def refused(feature):
    return pytest.raises(NotImplementedError, match=f"tilewright attention does not support .*{feature}")


def test_a_mask_of_another_rank():
    with pytest.raises(ValueError, match=r"attention_mask must be 2-D or 4-D, got shape \[1, 40, 40\]"):
        build("llama")(input_ids=random_tokens(1, LENGTH), attention_mask=torch.ones(1, LENGTH, LENGTH))


@pytest.mark.parametrize("inputs", [{"position_ids": PACKED}, {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS}])
@pytest.mark.parametrize("static", [False, True])
def test_packing_after_other_keys(inputs, static):
    model = build("llama")
    cache = cache_argument(model, StaticCache(model.config, 64) if static else DynamicCache())
    model(input_ids=random_tokens(1, 5), **cache)
    with refused("with a cache"):
        model(input_ids=random_tokens(1, LENGTH), **inputs, **cache)


@pytest.mark.parametrize(
    "name",
    ["bart", "deberta-v2", "convbert", "t5gemma", "deepseek_v4"],
    ids=["no positions", "own masks", "own encoder", "two stacks", "compressed keys"],
)
def test_packing_in_a_model_that_cannot_keep_sequences_apart(name):
    if name == "deepseek_v4":  # in 5.17 it widens only a real tensor to its compressed keys, and fails
        pytest.importorskip("transformers", "5.27")
    model, tokens = with_our_attention(tiny_model(name)), random_tokens(1, LENGTH)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    model(input_ids=tokens, position_ids=torch.arange(LENGTH)[None], **inputs)
    with refused("packed position_ids in .*cannot keep the sequences apart"):
        model(input_ids=tokens, position_ids=PACKED, **inputs)


def test_a_mask_for_other_keys():
    mask = AttentionMaskInterface()["tilewright"](batch_size=1, q_length=4, kv_length=4)
    query, key = torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 6, 8)
    with pytest.raises(ValueError, match="key must have the 4 tokens of attention_mask, got 6"):
        AttentionInterface()["tilewright"](torch.nn.Module(), query, key, key, mask)


def test_a_missing_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'tilewright\[transformers\]'"):
        register()
