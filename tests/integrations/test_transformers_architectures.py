"""Every text architecture gives eager attention's results: with padding, packing, a cache and in training."""

import itertools

import pytest
import torch

from tests.integrations.architectures import (
    ARCHITECTURES,
    is_multimodal,
    mixes_outside_attention,
    tiny_model,
    with_our_attention,
)
from tests.integrations.models import gradients, packed_positions, padding_mask

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LENGTHS = [11, 1, 14]
TOKENS = sum(LENGTHS)
# Others may refuse packed rows, if eager attention would mix their sequences.
PACKABLE = {"bert", "gemma2", "gemma3", "gpt2", "gpt_bigcode", "gpt_oss", "llama", "modernbert", "opt", "qwen2_vl"}


@pytest.fixture(params=ARCHITECTURES)
def models(request):
    """With our attention, and with eager's."""
    try:
        eager = tiny_model(request.param)
        with torch.no_grad():
            states(eager, tokens_of(1), attention_mask=torch.ones(1, TOKENS, dtype=torch.long))
    except Exception as failure:
        if is_multimodal(request.param):
            pytest.skip(f"no tiny model runs on text alone: {failure!r:.80}")
        raise
    return with_our_attention(eager), eager


def tokens_of(batch):
    return torch.randint(5, 90, (batch, TOKENS))


def states(model, tokens, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model(input_ids=tokens, **inputs)[0]


def is_close(actual, expected):
    return (actual - expected).norm() <= 1e-3 * expected.norm()


def assert_same(models, run, case):
    """Unless eager attention fails."""
    ours, eager = models
    try:
        torch.manual_seed(0)
        expected = run(eager)
    except Exception:
        return
    torch.manual_seed(0)
    assert is_close(run(ours), expected), case


def check_padding(models):
    tokens = tokens_of(2)
    # Recurrent and convolutional layers may pass on what attention has left at the padding, which means nothing.
    for gaps in ([[], []], [[(20, TOKENS)], []], [[(0, 4)], []], [[(5, 8)], [(0, 2), (22, TOKENS)]]):
        mask = padding_mask(TOKENS, gaps)

        def run(model, mask=mask):
            result = states(model, tokens, attention_mask=mask)
            return result[mask.bool()] if result.shape[:2] == mask.shape else result

        assert_same(models, run, gaps)
    assert_same(models, lambda model: states(model, tokens), "no mask")


def check_packing(models):
    (ours, eager), tokens, ones = models, tokens_of(1), torch.ones(1, TOKENS, dtype=torch.long)
    for start, inputs in itertools.product([0, 2], [{}, {"use_cache": False}, {"attention_mask": ones}]):
        positions = packed_positions([LENGTHS]) + start
        pieces = list(zip(tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True))
        try:
            alone = [states(eager, ids, position_ids=at, attention_mask=torch.ones_like(ids)) for ids, at in pieces]
            packed, expected = states(eager, tokens, position_ids=positions, **inputs), torch.cat(alone, 1)
        except Exception:
            continue
        try:
            actual = states(ours, tokens, position_ids=positions, **inputs)
        except NotImplementedError:
            assert ours.config.model_type not in PACKABLE
            assert packed.shape != expected.shape or not is_close(packed, expected), (start, inputs)
            continue
        if mixes_outside_attention(eager):
            actual, expected = actual[:, : LENGTHS[0]], alone[0]
        assert is_close(actual, expected), (start, inputs)

    for positions in (torch.arange(TOKENS) // 2, torch.randperm(TOKENS), torch.zeros(TOKENS, dtype=torch.long)):
        inputs = {"position_ids": positions[None], "attention_mask": ones}
        assert_same(models, lambda model, inputs=inputs: states(model, tokens, **inputs), positions)


def check_caches(models):
    tokens, mask = tokens_of(2)[:, :6], padding_mask(6, [[(0, 2)], []])
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "num_beams": 1, "disable_compile": True}
    for cache in (None, "static"):

        def run(model, cache=cache):
            inputs = {"input_ids": tokens, "attention_mask": mask, "cache_implementation": cache}
            return torch.stack(
                model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
            )

        assert_same(models, run, cache)


@torch.enable_grad()
def check_training(models):
    tokens, mask = tokens_of(2), padding_mask(TOKENS, [[(20, TOKENS)], []])

    def run(model):
        result = states(model.train(), tokens, attention_mask=mask)
        loss = (result[mask.bool()] if result.shape[:2] == mask.shape else result).square().mean()
        return torch.cat([gradient.flatten() for gradient in gradients(model, loss).values()])

    assert_same(models, lambda model: run(model).isfinite().float(), "dropout")
    for module in itertools.chain(*(model.modules() for model in models)):
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if type(value) is float and ("drop" in name or isinstance(holder, torch.nn.Dropout)):
                    setattr(holder, name, 0.0)
    assert_same(models, run, "no dropout")


@torch.no_grad()
def test_like_eager_attention(models):
    for check in (check_padding, check_packing, check_caches, check_training):
        check(models)
