"""Masks beyond a window: those that ranges express, and the layers that go to transformers' own attention."""

import random
import warnings
from contextlib import contextmanager

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, DynamicCache, StaticCache, masking_utils

from tests.integrations.architectures import tiny_model, with_our_attention
from tests.integrations.models import (
    assert_matches_eager,
    build,
    cache_argument,
    gradients,
    packed_positions,
    padding_mask,
    random_tokens,
    with_eager_attention,
)
from tilewright.integrations.transformers import _pattern

LENGTH = 40
ENDS, HOLES = [[(0, 7)], [(31, LENGTH)]], [[(0, 3), (10, 12)], [(20, 29)]]
LLAMA_4 = {"attention_chunk_size": 9, "head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 1}
IMAGES = [[0] * 8 + [1] * 12 + [0] * 2 + [1] * 4 + [0] * 14, [1] * 4 + [0] * 36]


@contextmanager
def falling_back(*expected):
    """Expects one warning for each text, and no other of ours."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(each.message) for each in caught if "tilewright" in str(each.message)]
    assert len(messages) == len(expected) and all(map(str.__contains__, messages, expected)), messages


def step(tokens, real=slice(None), **inputs):
    def run(model):
        states = model(input_ids=tokens, **inputs)[0][real]
        return {"states": states, **gradients(model, states.float().sin().sum())}

    return run


@pytest.mark.parametrize("gaps", [[[], []], ENDS, HOLES], ids=["plain", "padded", "holes"])
def test_chunks(device, gaps):
    mask = padding_mask(LENGTH, gaps, device)
    with falling_back():
        run = step(random_tokens(2, LENGTH, device), mask.bool(), attention_mask=mask)
        assert_matches_eager(build("llama4_text", device, **LLAMA_4), run)


@pytest.mark.parametrize("static", [False, True])
def test_chunks_in_a_cache(device, static):
    tokens, mask = random_tokens(2, LENGTH, device), padding_mask(LENGTH, [[(0, 4)], []], device)

    @torch.no_grad()
    def run(model):
        cache = StaticCache(model.config, max_cache_len=50) if static else DynamicCache(config=model.config)
        logits = [
            model(tokens[:, start:end], attention_mask=mask[:, :end], **cache_argument(model, cache)).logits
            for start, end in [(0, 7), (7, 12), (12, 13), (13, 14), (14, 27), (27, 28), (28, LENGTH)]
        ]
        return {"logits": torch.cat(logits, 1)[mask.bool()]}

    with falling_back():
        assert_matches_eager(build("llama4_text", device, **LLAMA_4), run)


@pytest.mark.parametrize("types", [IMAGES, [[0] * LENGTH] * 2], ids=["images", "text"])
@pytest.mark.parametrize("gaps", [None, ENDS], ids=["plain", "padded"])
def test_gemma_3s_image_blocks(device, types, gaps):
    model = with_our_attention(tiny_model("gemma3"))
    model = model.to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    mask = padding_mask(LENGTH, gaps or [[], []], device)
    inputs = {"attention_mask": mask if gaps else None, "token_type_ids": torch.tensor(types, device=device)}
    with falling_back():
        assert_matches_eager(model, step(torch.randint(5, 90, mask.shape, device=device), mask.bool(), **inputs))


def attend(create, implementation, heads, **overlay):
    config = build("mistral").config
    config._attn_implementation = implementation
    mask = create(config, torch.zeros(1, LENGTH, 1), None, None, **overlay)
    return AttentionInterface()[implementation](torch.nn.Module(), *heads, mask)[0]


def blocks(*numbers):
    return {"block_sequence_ids": torch.tensor(numbers).repeat_interleave(LENGTH // len(numbers))[None]}


@pytest.mark.parametrize("create", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask])
@pytest.mark.parametrize(
    ("overlay", "is_range"),
    [
        (blocks(-1, 0, 1, -1), True),
        (blocks(0, 0, 0, -1), True),
        (blocks(-1, 0, -1, 0, -1), False),
        ({"and_mask_function": lambda batch, head, query, key: key >= query // 2}, True),
        ({"and_mask_function": lambda batch, head, query, key: key != 5}, False),
        ({"or_mask_function": lambda batch, head, query, key: key == 35}, False),
    ],
)
def test_overlays(monkeypatch, create, overlay, is_range):
    monkeypatch.setattr(_pattern, "_ENTRIES_AT_ONCE", 7 * LENGTH)
    heads = torch.randn(3, 1, 2, LENGTH, 8)
    with falling_back(*[] if is_range else ["masks that are not a range"]):
        torch.testing.assert_close(*(attend(create, name, heads, **overlay) for name in ("tilewright", "sdpa")))


def test_blocks_in_a_compiled_model():
    config, heads, overlay = build("mistral").config, torch.randn(3, 1, 2, LENGTH, 8), blocks(-1, 0, 1, -1)
    create, layer, ours = (
        masking_utils.create_sliding_window_causal_mask,
        torch.nn.Module(),
        AttentionInterface()["tilewright"],
    )

    @torch.compile(fullgraph=True, backend="eager")
    def compiled():
        return ours(layer, *heads, create(config, torch.zeros(1, LENGTH, 1), None, None, **overlay))[0]

    with falling_back():
        torch.testing.assert_close(compiled(), attend(create, "sdpa", heads, **overlay))


def test_a_window_that_the_mask_function_keeps_to_itself():
    function, heads = masking_utils.sliding_window_causal_mask_function(8), torch.randn(3, 1, 2, LENGTH, 8)
    masks = {
        name: AttentionMaskInterface()[name](1, LENGTH, LENGTH, mask_function=function, allow_is_causal_skip=False)
        for name in ("tilewright", "sdpa")
    }
    with falling_back():
        torch.testing.assert_close(
            *(AttentionInterface()[name](torch.nn.Module(), *heads, masks[name])[0] for name in masks)
        )


def random_mask_arguments(rng):
    """As transformers' makers of masks would pass them."""
    batch, queries, size = rng.randint(1, 3), rng.choice([1, 2, 9, 20]), rng.randint(1, 8)
    past, room = rng.choice([0, 0, 6]), rng.choice([0, 0, 5])
    kv_offset, total = rng.randint(0, past), past + queries + room
    kind = rng.choice(["causal", "sliding", "chunked", "full", "two-sided"])
    function = {
        "causal": masking_utils.causal_mask_function,
        "sliding": masking_utils.sliding_window_causal_mask_function(size),
        "chunked": masking_utils.chunked_causal_mask_function(size, torch.randint(4, [batch])),
        "full": masking_utils.bidirectional_mask_function,
        "two-sided": masking_utils.sliding_window_bidirectional_mask_function(size),
    }[kind]
    causal, numbers = kind in ("causal", "sliding", "chunked"), (torch.rand(2, batch, total) < 0.25).cumsum(-1)
    if kind in ("causal", "sliding") and rng.random() < 0.3:
        function = masking_utils.or_masks(
            function, masking_utils.blockwise_overlay(numbers[0].where(numbers[0] % 2 == 0, -1))
        )
    if rng.random() < 0.3:
        function = masking_utils.and_masks(function, masking_utils.packed_sequence_mask_function(numbers[1]))
    gaps = [
        [sorted(rng.randint(0, total) for _ in "ab"), (0, rng.randint(0, 3))][rng.randint(0, 1) :] for _ in range(batch)
    ]
    return {
        "batch_size": batch,
        "q_length": queries,
        "kv_length": total - kv_offset,
        "q_offset": torch.tensor(past) if room else past,
        "kv_offset": kv_offset,
        "mask_function": function,
        "attention_mask": padding_mask(total, gaps)[:, : past + queries].bool() if rng.random() < 0.6 else None,
        "local_size": None if kind in ("causal", "full") else size,
        "allow_is_causal_skip": False,
    } | ({} if causal else {"allow_is_bidirectional_skip": False})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("can_read", [True, False])
def test_random_masks_against_transformers_own(monkeypatch, seed, can_read):
    """Unreadable patterns take the way that a compiled model takes."""
    rng = random.Random(seed)
    monkeypatch.setattr(_pattern, "can_read", lambda _: can_read)
    for _ in range(150):
        arguments = random_mask_arguments(rng)
        ours, expected = (AttentionMaskInterface()[name](**arguments) for name in ("tilewright", "sdpa"))
        batch, _, queries, keys = expected.shape
        # With equal scores and each key's value a feature of its own, the output shows the mask.
        value = torch.eye(keys).expand(batch, 1, -1, -1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if not can_read else "error")
            out, _ = AttentionInterface()["tilewright"](
                torch.nn.Module(), torch.zeros(batch, 1, queries, keys), value, value, ours
            )
        assert torch.equal(out.transpose(1, 2) > 0, expected) and torch.equal(ours == 0, expected), arguments


def test_a_packed_row_is_never_asked_for_its_matrix(monkeypatch):
    monkeypatch.delattr(_pattern.MaskFunction, "matrix")
    build("gemma2")(random_tokens(1, LENGTH), position_ids=packed_positions([[15, 25]]), use_cache=False)


@pytest.mark.parametrize(("name", "back_end"), [("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")])
def test_a_4d_mask_has_the_last_word(device, name, back_end):
    model, tokens = build(name, device), random_tokens(1, LENGTH, device)
    bias, positions = torch.randn(1, 1, LENGTH, LENGTH, device=device), packed_positions([[15, 25]], device)
    with falling_back(f"4-D masks, so {type(model.model.layers[0].self_attn).__name__} runs {back_end}"):
        assert_matches_eager(
            model, lambda model: step(tokens, attention_mask=bias.to(model.dtype), position_ids=positions)(model)
        )


def test_position_biases(device):
    model, mask = build("t5", device, AutoModel, d_ff=64, num_layers=2), padding_mask(LENGTH, ENDS, device)
    tokens = random_tokens(2, LENGTH, device)
    with falling_back("position biases"):
        assert_matches_eager(model, step(tokens, attention_mask=mask, decoder_input_ids=tokens[:, :25]))


@pytest.mark.parametrize("given", ["nothing", "position_ids", "cu_seq_lens"])
def test_wide_heads_keep_sequences_apart(device, given):
    model, tokens = build("llama", device, head_dim=512), random_tokens(1, LENGTH, device)
    lengths = [LENGTH] if given == "nothing" else [15, 25]
    inputs = {"position_ids": packed_positions([lengths], device)}
    if given == "cu_seq_lens":
        inputs["cu_seq_lens_q"] = torch.tensor([0, 15, LENGTH], device=device)
    with falling_back("heads of 512 features"):
        assert_matches_eager(
            model,
            lambda model: {"logits": model(tokens, **inputs).logits},
            lambda model: {"logits": torch.cat([model(piece).logits for piece in tokens.split(lengths, 1)], 1)},
        )


def test_float32_on_a_gpu(gpu):
    mask = padding_mask(LENGTH, ENDS, gpu)
    with falling_back("float32 on cuda"):
        assert_matches_eager(
            build("mistral", gpu).float(), step(random_tokens(2, LENGTH, gpu), mask.bool(), attention_mask=mask)
        )


def test_output_attentions():
    model, tokens = build("llama"), random_tokens(1, LENGTH)
    with falling_back("output_attentions"):
        weights = model(tokens, output_attentions=True).attentions
    torch.testing.assert_close(weights, with_eager_attention(model)(tokens, output_attentions=True).attentions)


@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_a_model_with_its_own_attention(name):
    eager, mask, tokens = tiny_model(name), padding_mask(LENGTH, ENDS), random_tokens(2, LENGTH)
    with pytest.warns(match="own attention"):
        model = with_our_attention(eager)
    torch.testing.assert_close(*(each(tokens, attention_mask=mask).logits for each in (model, eager)))


def test_a_model_that_computes_with_the_mask_gets_eagers():
    real = padding_mask(LENGTH, HOLES).bool()
    ours, eager = (
        AttentionMaskInterface()[name](2, LENGTH, LENGTH, attention_mask=real) for name in ("tilewright", "eager")
    )
    assert ours.to("cpu") is ours and ours.shape == eager.shape and ours.built is None
    for compute in (lambda m: m[:, 0, 1:], lambda m: torch.ones(1) + m, lambda m: 1 - m, lambda m: m == 0):
        assert torch.equal(compute(ours), compute(eager))
    assert torch.equal(ours.to(torch.float64), eager.double()) and torch.equal(ours.squeeze(1), eager[:, 0])
