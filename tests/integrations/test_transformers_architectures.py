"""Packed rows, and rows that only look so, in every text architecture: the right result, or an error."""

import itertools
from unittest.mock import patch

import pytest
import torch

from tests.integrations.architectures import (
    ARCHITECTURES,
    is_multimodal,
    mixes_outside_attention,
    tiny_model,
    with_our_attention,
)
from tests.integrations.models import packed_positions
from tilewright.integrations.transformers import _attention

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LENGTHS = [11, 1, 14]
TOKENS = sum(LENGTHS)
# An architecture that this names may not get by with an error.
SERVED = {"bert", "gemma2", "gemma3", "gpt2", "gpt_bigcode", "gpt_oss", "llama", "modernbert", "opt", "qwen2_vl"}


def states(model, tokens, positions, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model(input_ids=tokens, position_ids=positions, **inputs)[0]


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_no_silent_error(name):
    tokens, ones = torch.randint(5, 90, (1, TOKENS)), torch.ones(1, TOKENS, dtype=torch.long)
    try:
        eager = tiny_model(name)
        states(eager, tokens, torch.arange(TOKENS)[None], attention_mask=ones)
    except Exception as failure:
        if is_multimodal(name):
            pytest.skip(f"no tiny model runs on text alone: {failure!r:.80}")
        raise

    def ours(positions, **inputs):
        try:
            return states(with_our_attention(eager), tokens, positions, **inputs)
        except Exception:
            if name in SERVED:
                raise
            return None

    for start, inputs in itertools.product([0, 2], [{}, {"use_cache": False}, {"attention_mask": ones}]):
        positions = packed_positions([LENGTHS]) + start
        with patch.object(_attention, "attention_varlen_with_lse", wraps=_attention.attention_varlen_with_lse) as spy:
            if (actual := ours(positions, **inputs)) is None:
                continue
        assert spy.call_args.args[3].diff().tolist() == LENGTHS
        pieces = zip(tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True)
        alone = [states(eager, *piece, attention_mask=torch.ones_like(piece[0])) for piece in pieces]
        if mixes_outside_attention(eager):
            actual, alone = actual[:, : LENGTHS[0]], alone[:1]
        assert error(actual, torch.cat(alone, 1)) < 1e-3, (start, inputs)

    for positions in (torch.arange(TOKENS) // 2, torch.randperm(TOKENS), torch.zeros(TOKENS, dtype=torch.long)):
        if (actual := ours(positions[None], attention_mask=ones)) is not None:
            assert error(actual, states(eager, tokens, positions[None], attention_mask=ones)) < 1e-3, positions
