"""Which rows are packed, and that their sequences stay apart however the model is called."""

import pytest
import torch
from transformers import AutoModel, DataCollatorWithFlattening, StaticCache

from tests.integrations.models import (
    WINDOW,
    assert_matches_eager,
    build,
    cache_argument,
    gradients,
    packed_positions,
    padding_mask,
    random_tokens,
)
from tilewright.integrations.transformers._positions import find_restarts

LENGTHS = [31, 1, 40]
LENGTH = sum(LENGTHS)
SETTINGS = {
    "llama": {},
    "gpt_bigcode": {},  # whose attention is not handed the positions
    "bert": {},
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}
every_model = pytest.mark.parametrize("name", SETTINGS)


def base_model(name, device, **settings):
    model = build(name, device, AutoModel, **SETTINGS[name], **settings)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # ModernBERT's own are too small for a mask to matter
            torch.nn.init.normal_(module.weight, std=0.15)
    return model


def assert_matches_each_alone(model, tokens, positions, lengths, real=slice(None), **inputs):
    direction = torch.randn(sum(lengths), model.config.hidden_size).to(tokens.device)

    def results(model, states):
        return {"states": states, **gradients(model, (states * direction).sum())}

    def alone(model):
        pieces = zip(*(tensor[real].flatten().split(lengths) for tensor in (tokens, positions)), strict=True)
        return results(model, torch.cat([model(ids[None], position_ids=at[None])[0][0] for ids, at in pieces]))

    def together(model):
        return results(model, model(tokens, position_ids=positions, **inputs)[0][real].flatten(0, -2))

    assert_matches_eager(model, together, alone)


@pytest.mark.parametrize(
    ("positions", "restarts"),
    [
        ([0, 1, 2, 0, 1], [3]),
        ([2, 3, 2, 2, 3], [2, 3]),
        ([5, 6, 0, 1, 0], [2, 4]),
        ([0, 1, 2, 3, 4], []),
        ([0, 0, 0, 0, 0], []),
        ([0, 0, 1, 1, 2], []),
        ([3, 0, 1, 4, 2], []),
        ([0, 1, 2, 7, 8], []),
        ([None, None, 0, 1, 2], []),
        ([None, 0, 1, 0, None], [3]),
        ([0, None, 1, 2, None], []),
        ([0, None, 2, 0, 1], [3]),
    ],
    ids=str,
)
def test_what_counts_as_packed(positions, restarts):
    """None is padding, at position 0."""
    real, values = torch.tensor([[at is not None for at in positions]]), torch.tensor([[at or 0 for at in positions]])
    assert find_restarts(values, real)[0].nonzero().flatten().tolist() == restarts


@every_model
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("given", ["nothing", "a mask of ones", "no cache"])
def test_the_flattening_collator(device, name, start, given):
    samples = [{"input_ids": tokens.tolist()} for tokens in random_tokens(1, LENGTH)[0].split(LENGTHS)]
    batch = DataCollatorWithFlattening()(samples)
    tokens, positions = batch["input_ids"].to(device), batch["position_ids"].to(device) + start
    inputs = {"a mask of ones": {"attention_mask": torch.ones_like(tokens)}, "no cache": {"use_cache": False}}
    assert_matches_each_alone(base_model(name, device), tokens, positions, LENGTHS, **inputs.get(given, {}))


@every_model
def test_packed_and_plain_rows_between_padding(device, name):
    mask = padding_mask(LENGTH, [[(0, 7)], [(60, LENGTH)], [(50, LENGTH)]], device)
    positions = packed_positions([[7, 30, 35], [20, 40, 12], [LENGTH]], device)
    model, tokens = base_model(name, device), random_tokens(3, LENGTH, device)
    assert_matches_each_alone(model, tokens, positions, [30, 35, 20, 40, 50], mask.bool(), attention_mask=mask)


@pytest.mark.parametrize("bounds", [False, True])
def test_packing_into_an_empty_static_cache(device, bounds):
    model = base_model("llama", device)
    cache = cache_argument(model, StaticCache(model.config, LENGTH + 50))
    if bounds:
        cache |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 31, 32, LENGTH], device=device))
    tokens, positions = random_tokens(1, LENGTH, device), packed_positions([LENGTHS], device)
    assert_matches_each_alone(model, tokens, positions, LENGTHS, **cache)


def test_cross_attention_is_not_cut(device):
    """Even where the encoder has as many tokens as the packed row."""
    model = base_model("bert", device, is_decoder=True, add_cross_attention=True)
    tokens, positions = random_tokens(1, LENGTH, device), packed_positions([LENGTHS], device)
    encoded = torch.randn(1, LENGTH, 64, device=device)

    def states(model, tokens, positions):
        return model(tokens, position_ids=positions, encoder_hidden_states=encoded.to(model.dtype))[0]

    def alone(model):
        pieces = zip(tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True)
        return {"states": torch.cat([states(model, *piece) for piece in pieces], 1)}

    assert_matches_eager(model, lambda model: {"states": states(model, tokens, positions)}, alone)


@every_model
@pytest.mark.parametrize("pattern", ["pairs", "shuffled", "zeros"])
@pytest.mark.parametrize("masked", [True, False])
def test_other_positions_are_not_packing(device, name, pattern, masked):
    columns = torch.arange(LENGTH)
    positions = {"pairs": columns // 2, "shuffled": torch.randperm(LENGTH), "zeros": 0 * columns}[pattern][None]
    tokens = random_tokens(1, LENGTH, device)
    inputs = {"position_ids": positions.to(device), "attention_mask": torch.ones_like(tokens) if masked else None}
    assert_matches_eager(base_model(name, device), lambda model: {"states": model(tokens, **inputs)[0]})


@every_model
@pytest.mark.parametrize("masked", [True, False])
def test_a_compiled_model_with_position_ids_alone(name, masked):
    torch.compiler.reset()
    model, tokens = base_model(name, torch.device("cpu")), random_tokens(1, LENGTH)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    inputs = {"attention_mask": torch.ones_like(tokens) if masked else None, "use_cache": False}
    for index, lengths in enumerate([LENGTHS, [LENGTH], LENGTHS[::-1]]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            states = compiled(tokens, position_ids=packed_positions([lengths]), **inputs)[0]
        alone = [model(piece, position_ids=torch.arange(piece.shape[1])[None])[0] for piece in tokens.split(lengths, 1)]
        torch.testing.assert_close(states, torch.cat(alone, 1), atol=1e-4, rtol=1e-4)


@every_model
@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens"])
def test_packing_around_holes(device, name, given):
    mask, lengths = padding_mask(LENGTH, [[(0, 3), (31, 35)]], device), [28, 37]
    positions, inputs = packed_positions([[3, 32, 37]], device), {"attention_mask": mask}
    if given == "cu_seq_lens":
        inputs["cu_seq_lens_q"] = torch.tensor([0, 35, LENGTH], device=device)
    assert_matches_each_alone(
        base_model(name, device), random_tokens(1, LENGTH, device), positions, lengths, mask.bool(), **inputs
    )
