"""Caches and `generate` through the transformers back end."""

import huggingface_hub
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
)

from tests.integrations.models import (
    DECODERS,
    WINDOW,
    assert_matches_eager,
    build,
    cache_argument,
    padding_mask,
    random_tokens,
)

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = WINDOW - 4  # so that the sliding caches fill up on the way
STEPS = 8


def dictated(tokens, mask, **options):
    """The logits of `generate`, whose choices are fixed so that a near tie cannot part two runs."""
    script = random_tokens(len(tokens), PROMPT + STEPS).tolist()

    def run(model):
        out = model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=STEPS,
            prefix_allowed_tokens_fn=lambda row, so_far: [script[row][len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
            **{"disable_compile": True, **options},
        )
        # The first step may follow padding, where eager attention's result means nothing.
        return {"first": out.logits[0][mask[:, -1].bool()], "later": torch.stack(out.logits[1:])}

    return run


@pytest.mark.parametrize("name", [*DECODERS, "qwen2_moe", "phimoe"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_from_left_padded_prompts(device, name, cache):
    mask = padding_mask(PROMPT, [[], [(0, 3)], [(0, PROMPT - 1)]], device)
    run = dictated(random_tokens(3, PROMPT, device), mask, cache_implementation=cache)
    assert_matches_eager(build(name, device), run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_after_right_padding_leaves_holes(device, cache):
    mask = padding_mask(PROMPT, [[], [(11, PROMPT)], [(0, 2), (17, PROMPT)]], device)
    run = dictated(random_tokens(3, PROMPT, device), mask, cache_implementation=cache)
    assert_matches_eager(build("gpt_oss", device), run)


def test_cross_attention(device):
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
    }
    model = build("bart", device, AutoModelForSeq2SeqLM, init_std=0.15, forced_eos_token_id=None, **sizes)
    mask = padding_mask(PROMPT, [[], [(0, 3)], [(7, PROMPT)]], device)
    assert_matches_eager(model, dictated(random_tokens(3, PROMPT, device), mask))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("name", "gaps"),
    [("gemma2", None), ("gemma2", [[(0, 13)], [(60, 80)]]), ("llama", [[(0, 3), (14, 18)], [(25, 40), (70, 80)]])],
    ids=["plain", "padded", "holes"],
)
def test_a_prompt_in_pieces(device, static, name, gaps):
    tokens, mask = random_tokens(2, 80, device), padding_mask(80, gaps or [[], []], device)

    @torch.no_grad()
    def in_pieces(model):
        cache = StaticCache(model.config, max_cache_len=100) if static else DynamicCache(config=model.config)
        logits = []
        for start, end in [(0, 10), (10, 20), (20, 21), (21, 50), (50, 51), (51, 80)]:
            inputs = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end] if gaps else None}
            logits.append(model(**inputs, **cache_argument(model, cache)).logits)
        return {"logits": torch.cat(logits, 1)[mask.bool()]}

    def at_once(model):
        return {"logits": model(input_ids=tokens, attention_mask=mask).logits[mask.bool()]}

    assert_matches_eager(build(name, device), in_pieces, at_once)


@pytest.mark.parametrize("name", DECODERS)
def test_generate_batch_gives_the_tokens_of_generate(device, name):
    """With fewer tokens in a step than a prompt has, so that pieces of prompts and decoding mix."""
    model, prompts = build(name, device), [random_tokens(1, length, device) for length in (3, 50, 17, 1)]
    sampling = GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32)
    results = model.generate_batch([prompt[0].tolist() for prompt in prompts], sampling, batching, progress_bar=False)
    assert model.config._attn_implementation == "tilewright" and len(results) == len(prompts)
    for prompt, result in zip(prompts, results.values(), strict=True):
        tokens = prompt.new_tensor([result.generated_tokens])
        assert tokens.shape == (1, STEPS)
        if device.type == "cpu":
            assert torch.equal(tokens, model.generate(prompt, sampling)[:, -STEPS:])
        else:  # in bfloat16 a near tie may go either way
            logits = model(torch.cat([prompt, tokens], 1)).logits[0, -STEPS - 1 : -1].float()
            assert (logits.amax(-1) - logits.gather(1, tokens.T)[:, 0] < 0.15 * logits.std()).all()


@pytest.fixture(scope="module")
def pretrained():
    files = {"repo_id": PRETRAINED, "allow_patterns": ["*.json", "*.txt", "model.safetensors"]}
    try:
        if not isinstance(huggingface_hub.try_to_load_from_cache(PRETRAINED, "model.safetensors"), str):
            # Fails quickly without a network, where a download would retry.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(PRETRAINED, "config.json"), timeout=5)
            huggingface_hub.snapshot_download(**files)
    except Exception as error:  # the types depend on the hub client's HTTP library
        pytest.skip(f"cannot fetch {PRETRAINED}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left", local_files_only=True)
    return tokenizer, AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, local_files_only=True)


@pytest.mark.parametrize(("rows", "cache"), [(1, "dynamic"), (2, "dynamic"), (2, "static")])
def test_a_pretrained_model_gives_the_same_logits_and_text(pretrained, rows, cache):
    tokenizer, model = pretrained
    prompts = ["The capital of France is", "Here is a short list of animals that live in the sea, by size:"][:rows]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert bool(inputs.attention_mask.all()) == (rows == 1)

    @torch.no_grad()
    def run(implementation):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        tokens = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False, cache_implementation=cache)
        return model(**inputs).logits[inputs.attention_mask.bool()], tokenizer.batch_decode(tokens)

    (logits, text), (expected_logits, expected_text) = run("tilewright"), run("eager")
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
    assert text == expected_text and "Paris" in text[0]
