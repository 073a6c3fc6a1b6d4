"""Losses and gradients through the transformers back end."""

import copy
import itertools

import pytest
import torch
from transformers import AttentionInterface, AutoModel, StaticCache

from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tests.integrations.models import (
    DECODERS,
    IGNORED,
    WINDOW,
    assert_matches_eager,
    build,
    cache_argument,
    gradients,
    packed_positions,
    padding_mask,
    random_tokens,
    with_eager_attention,
)

LENGTH = 150
ENDS = [[(0, 37)], [(101, LENGTH)], [(0, 5), (140, LENGTH)]]
HOLES = [[(0, 9), (40, 75)], [(1, 2), (70, 71), (120, LENGTH)], []]
PACKED = [[60, 1, 89], [LENGTH], [131, 19]]


def training_step(model, tokens, real, predicted, **inputs):
    """`predicted` marks the tokens that follow a real token of their own sequence."""
    out = model(input_ids=tokens, labels=tokens.masked_fill(~predicted, IGNORED), **inputs)
    return {"loss": out.loss, "logits": out.logits[real], **gradients(model, out.loss)}


def padded_step(tokens, mask):
    real = mask.bool()
    return lambda model, **inputs: training_step(
        model, tokens, real, real & real.roll(1, 1), **{"attention_mask": mask, **inputs}
    )


def one_by_one(sequences):
    """The reference for packing: eager attention ignores cu_seq_lens_q, and gpt-oss's ignores position_ids too."""

    def run(model):
        logits = [model(input_ids=tokens[None], use_cache=False).logits[0] for tokens in sequences]
        scores, labels = torch.cat([part[:-1] for part in logits]), torch.cat([tokens[1:] for tokens in sequences])
        loss = torch.nn.functional.cross_entropy(scores.float(), labels)
        return {"loss": loss, "logits": torch.cat(logits), **gradients(model, loss)}

    return run


@pytest.mark.parametrize("name", [*DECODERS, "qwen2_moe", "phimoe"])
@pytest.mark.parametrize("padded", [False, True])
def test_loss_and_gradients(device, name, padded):
    mask = padding_mask(LENGTH, ENDS if padded else [[]], device)
    step = padded_step(random_tokens(*mask.shape, device), mask)
    assert_matches_eager(build(name, device), lambda model: step(model, attention_mask=mask if padded else None))


@pytest.mark.parametrize("gaps", [[[(101, LENGTH)]], [[(40, 50)]]], ids=["right", "hole"])
def test_padding_after_real_tokens_has_eagers_outputs_too(device, gaps):
    tokens, mask = random_tokens(1, LENGTH, device), padding_mask(LENGTH, gaps, device)
    assert_matches_eager(build("llama", device), lambda model: {"logits": model(tokens, attention_mask=mask).logits})


def test_qwen2_moe_with_its_window_off(device):
    model = build("qwen2_moe", device, use_sliding_window=False, layer_types=None)
    assert_matches_eager(model, padded_step(random_tokens(3, LENGTH, device), padding_mask(LENGTH, HOLES, device)))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("phimoe", {"sliding_window": WINDOW - 1}),
    ],
)
def test_the_comparison_notices_a_small_change(device, name, setting):
    model, changed = build(name, device), build(name, device, **setting)
    changed.load_state_dict(model.state_dict())
    step = padded_step(random_tokens(3, LENGTH, device), padding_mask(LENGTH, ENDS, device))
    with pytest.raises(AssertionError, match="the error is"):
        assert_matches_eager(model, lambda _: step(changed), step)


@pytest.mark.parametrize("name", DECODERS)
def test_static_cache(device, name):
    step = padded_step(random_tokens(3, LENGTH, device), padding_mask(LENGTH, ENDS, device))
    assert_matches_eager(
        build(name, device),
        lambda model: step(model, **cache_argument(model, StaticCache(model.config, max_cache_len=LENGTH + 50))),
    )


@pytest.mark.parametrize("name", DECODERS)
def test_padding_holes(device, name):
    step = padded_step(random_tokens(3, LENGTH, device), padding_mask(LENGTH, HOLES, device))
    assert_matches_eager(build(name, device), step)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("given", ["position_ids", "position_ids and a cache", "cu_seq_lens"])
def test_packing(device, name, given):
    tokens, positions = random_tokens(3, LENGTH, device), packed_positions(PACKED, device)
    lengths = list(itertools.chain(*PACKED))
    inputs = {"position_ids": positions, "use_cache": given == "position_ids and a cache"}
    if given == "cu_seq_lens":
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
        inputs.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=LENGTH, max_length_k=LENGTH)
    assert_matches_eager(
        build(name, device),
        lambda model: training_step(model, tokens, positions >= 0, positions > 0, **inputs),
        one_by_one(tokens.flatten().split(lengths)),
    )


def test_cu_seq_lens_alone_keeps_sequences_apart(device):
    model, tokens = build("llama", device), random_tokens(1, LENGTH, device)
    other = torch.cat([random_tokens(1, 60, device), tokens[:, 60:]], 1)
    bounds = torch.tensor([0, 60, LENGTH], device=device)
    first, second = (model(input_ids=ids, cu_seq_lens_q=bounds).logits for ids in (tokens, other))
    assert torch.equal(first[:, 60:], second[:, 60:]) and not torch.equal(first[:, :60], second[:, :60])


def test_packing_between_padding(device):
    tokens, mask = random_tokens(2, LENGTH, device), padding_mask(LENGTH, [[(0, 20)], [(120, LENGTH)]], device)
    positions, real = packed_positions([[20, 50, 80], [70, 50, 30]], device), mask.bool()
    inputs = {"attention_mask": mask, "position_ids": positions}
    assert_matches_eager(
        build("gemma2", device),
        lambda model: training_step(model, tokens, real, real & (positions > 0), **inputs),
        one_by_one(tokens[real].split([50, 80, 70, 50])),
    )


@pytest.mark.parametrize(
    ("name", "gaps", "settings"),
    [
        ("bert", [[]], {}),
        ("bert", ENDS, {}),
        ("bert", HOLES, {}),
        ("bert", ENDS, {"hidden_size": 48}),  # heads of 12 features
        ("modernbert", ENDS, {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}),
        ("modernbert", HOLES, {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}),
        ("mistral", ENDS, {"is_causal": False}),
    ],
    ids=["plain", "padded", "holes", "narrow heads", "window", "holes under a window", "decoder as encoder"],
)
def test_encoders(device, name, gaps, settings):
    mask = padding_mask(LENGTH, gaps, device)
    tokens, model = random_tokens(*mask.shape, device), build(name, device, AutoModel, **settings)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # ModernBERT's own are too small for a mask to matter
            torch.nn.init.normal_(module.weight, std=0.15)
    direction = torch.randn(int(mask.sum()), model.config.hidden_size).to(device)

    def run(model):
        states = model(input_ids=tokens, attention_mask=mask).last_hidden_state[mask.bool()]
        return {"states": states, **gradients(model, (states * direction).sum())}

    assert_matches_eager(model, run)


def test_values_narrower_than_keys(device):
    sizes = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "kv_lora_rank": 32, "q_lora_rank": 32}
    model = build("deepseek_v3", device, num_key_value_heads=4, first_k_dense_replace=2, **sizes)
    assert_matches_eager(model, padded_step(random_tokens(3, LENGTH, device), padding_mask(LENGTH, ENDS, device)))


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("gpt2", {"attn_pdrop": 0.3, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
        ("bert", {"attention_probs_dropout_prob": 0.3, "hidden_dropout_prob": 0.0}),
    ],
)
def test_dropout_is_as_large_as_eagers(device, name, rates):
    model, tokens = build(name, device, AutoModel, **rates), random_tokens(8, LENGTH, device)

    def noise(model):
        return (model.train()(tokens)[0] - model.eval()(tokens)[0]).float().norm().item()

    assert noise(model) == pytest.approx(noise(with_eager_attention(model)), rel=0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_keywords_stand_in_for_a_missing_mask(causal):
    query, key, value = torch.randn(3, 2, 4, 20, 8)
    distance = torch.arange(20)[:, None] - torch.arange(20)
    seen = (distance < 5) & (distance >= (0 if causal else -4))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen)
    attend = AttentionInterface()["tilewright"]
    out, _ = attend(torch.nn.Module(), query, key, value, None, is_causal=causal, sliding_window=5)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_gradient_checkpointing(device):
    model, tokens = build("gpt_oss", device).train(), random_tokens(3, LENGTH, device)
    positions = packed_positions(PACKED, device)

    def run():
        step = training_step(model, tokens, positions >= 0, positions > 0, position_ids=positions, use_cache=False)
        return [tensor.flatten() for tensor in step.values()]

    with poisoned_allocations():
        expected = run()
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        assert_same_bits(run(), expected)


@pytest.mark.parametrize("name", DECODERS)
def test_two_training_runs_end_with_the_same_bits(device, name):
    # On a GPU the order of dQ's sum matters only from three key blocks on.
    length, window = (32, 12) if device.type == "cpu" else (640, 400)
    start = build(name, device, **({} if name == "llama" else {"sliding_window": window})).train()
    tokens = random_tokens(2, length, device)
    mask = padding_mask(length, [[(0, 5)], [(length - 7, length)]], device)
    batches = [
        {"attention_mask": mask, "labels": tokens.masked_fill(mask * mask.roll(1, 1) == 0, IGNORED)},
        {"position_ids": packed_positions([[9, length - 9], [length]], device), "labels": tokens},
    ]

    def train():
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for batch in itertools.islice(itertools.cycle(batches), 50):
            loss = model(input_ids=tokens, use_cache=False, **batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        assert losses[-2] < 0.8 * losses[0]
        return [parameter.detach() for parameter in model.parameters()]

    with poisoned_allocations():  # which also selects torch's deterministic kernels for the rest of the model
        assert_same_bits(train(), train())


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("gaps", [ENDS, HOLES], ids=["ends", "holes"])
def test_gradients_of_each_sample(name, gaps):
    model, masks = build(name), padding_mask(LENGTH, gaps, "cpu")
    eager, tokens = with_eager_attention(model), random_tokens(*masks.shape, "cpu")
    model.set_experts_implementation("tilewright" if name == "gpt_oss" else "eager")

    def loss(parameters, model, tokens, mask):
        logits = torch.func.functional_call(model, parameters, (tokens[None], mask[None]), {"use_cache": False}).logits
        return (logits[0].square().mean(1) * mask).mean()

    actual = torch.vmap(torch.func.grad(loss), (None, None, 0, 0))(dict(model.named_parameters()), model, tokens, masks)
    for place, sample in enumerate(zip(tokens, masks, strict=True)):
        expected = gradients(eager, loss({}, eager, *sample))
        ours = [each[place] for each in actual.values()]
        torch.testing.assert_close(ours, list(expected.values()), rtol=1e-3, atol=1e-4)
