"""Every text architecture gives eager attention's results: with padding, packing, a cache and in training."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.integrations.architectures import (
    ARCHITECTURES,
    IMAGES_AND_SOUND,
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
def models(request, monkeypatch):
    """With our attention, and with eager's."""
    if request.param == "kolibri1_1":  # rounding to four bits makes much of a last bit
        monkeypatch.setattr("transformers.models.kolibri1_1.modeling_kolibri1_1.nvfp4_fake_quantize", torch.clone)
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
    if model.config.model_type == "diffusion_gemma" and "attention_mask" in inputs:  # or its decoder reads the padding
        canvas = (0, model.config.canvas_length)
        inputs["decoder_attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], canvas, value=1)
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
            mixes = packed.shape != expected.shape or not is_close(packed, expected)
            assert mixes or ours.config.model_type == "mra", (
                start,
                inputs,
            )  # which without its kernel attends to nothing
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


def images_or_sound(model):
    config = model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 64)
        return {
            "pixel_values": torch.randn(
                2, getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
            )
        }
    if config.model_type == "whisper":
        inputs = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        inputs = {"input_values": torch.randn(2, 4000), "attention_mask": padding_mask(4000, [[(2500, 4000)], []])}
    return inputs | ({"decoder_input_ids": tokens_of(2)} if config.is_encoder_decoder else {})


@pytest.mark.parametrize("name", IMAGES_AND_SOUND)
@torch.no_grad()
def test_images_and_sound(name):
    try:
        eager = tiny_model(name)
        inputs = images_or_sound(eager)
        expected = tree_leaves(eager(**inputs)[0])[0]
    except Exception as failure:
        pytest.skip(f"no tiny model runs on these inputs: {failure!r:.80}")
    if not expected.isfinite().all():
        pytest.skip("the random weights overflow")
    assert is_close(tree_leaves(with_our_attention(eager)(**inputs)[0])[0], expected)
