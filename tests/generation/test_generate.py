"""Decoding, sampling, the cache between calls, and refusals."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gguf_files import writer
from tests.gguf_files.models import VOCABULARY, small_model
from tests.helpers.promises import launches
from tilewright.generation import load
from tilewright.generation._sampling import Sampler, Sampling

from .files import WIDTH, hybrid, write

PROMPTS = [[5], list(range(100, 170)), [7, 8, 9], list(range(20))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("models"), hybrid(rotated=True, grouped=True)
    plain = writer.write(folder / "qwen3.gguf", *small_model("qwen3", rotated=lambda name: True)[1:])
    return {"qwen35": model.write(folder / "qwen35.gguf"), "qwen3": plain}


@pytest.fixture(params=["qwen35", "qwen3"])
def path(request, files):
    return files[request.param]


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)


def shortfall(model, prompt, answer):
    """Of each token's logit from the largest, in one full pass."""
    logits = model.logits(prompt + answer[:-1])[len(prompt) - 1 :]
    return (logits.amax(1) - logits[range(len(answer)), answer]).max().item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.25), (torch.float16, 0.03)])
@pytest.mark.parametrize("batch", [1, 3])
def test_unequal_prompts_agree_with_one_full_pass(path, device, dtype, tolerance, batch):
    model, reference = load(path, device, dtype, context=128, batch=batch), load(path, "cpu", context=128)
    answers = model.generate(PROMPTS, 24)
    assert [len(answer) for answer in answers] == [24] * 4 and len(set(answers[1])) > 4
    assert max(shortfall(reference, *pair) for pair in zip(PROMPTS, answers, strict=True)) <= tolerance
    assert model.generate(PROMPTS, 24) == answers


def test_a_step_is_one_graph_and_memory_stays_put(path, gpu):
    model = load(path, gpu, context=512)
    for options in [{}, {"temperature": 1.0, "top_k": 9, "top_p": 0.9}]:
        model.generate(PROMPTS[:1], 3, **options)
        held, counts = torch.cuda.memory_allocated(), []
        for tokens in (5, 25):
            with torch.profiler.profile() as profile:
                model.generate(PROMPTS[:1], tokens, **options)
            names = [event.name for event in profile.events()]
            counts.append((sum("LaunchKernel" in name for name in names), sum("GraphLaunch" in name for name in names)))
        assert counts[1] == (counts[0][0], 24) and torch.cuda.memory_allocated() == held
    assert any("mat_vec" in name or "fma_kernel" in name for name in launches(lambda: model.logits([1])))


def test_ten_thousand_tokens_from_two_models_side_by_side(files, gpu):
    """Each model has a stream of its own."""
    models = [load(path, gpu, context=10_240) for path in files.values()]

    def answer(model):
        return model.generate(PROMPTS[:1], 10_000)[0]

    alone, held = list(map(answer, models)), torch.cuda.memory_allocated()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, models)) == alone
    assert [len(tokens) for tokens in alone] == [10_000] * 2 and torch.cuda.memory_allocated() == held


def test_each_sequence_ends_at_its_own_stop_token_or_context(path, device):
    model = load(path, device, torch.float32, context=80, batch=4)
    with pytest.warns(UserWarning, match="the context of 80 tokens is full"):
        whole = model.generate(PROMPTS, 30)
    assert [len(answer) for answer in whole] == [30, 10, 30, 30]
    model.stop_tokens = {whole[0][3], whole[1][0]}
    ends = [next((n + 1 for n, token in enumerate(answer) if token in model.stop_tokens), None) for answer in whole]
    assert model.generate(PROMPTS, 30) == [answer[:end] for answer, end in zip(whole, ends, strict=True)]
    assert model.generate(PROMPTS, 0) == [[]] * 4 and model.generate([], 5) == []


def test_a_seed_fixes_the_draws_on_any_device_and_batch(path, device):
    one, many = load(path, "cpu"), load(path, device, torch.float32, batch=3)
    options = {"temperature": 0.9, "top_k": 50, "top_p": 0.95}
    expected = one.generate(PROMPTS, 6, **options, seed=3)
    assert many.generate(PROMPTS, 6, **options, seed=3) == expected != many.generate(PROMPTS, 6, **options, seed=4)
    assert list(many.stream(PROMPTS[0], 6, **options, seed=3)) == expected[0]
    unseeded = [many.generate(PROMPTS, 6, **options) for _ in range(2)]
    torch.manual_seed(0)
    assert many.generate(PROMPTS, 6, **options) == unseeded[0] != unseeded[1]
    for greedy in [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}]:
        assert many.generate(PROMPTS, 6, **options | greedy) == one.generate(PROMPTS, 6)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [1, 8, 0, 4, 3]),
        (0.5, 99, 1, [1, 64, 0, 16, 9]),
        (1, 3, 1, [0, 8, 0, 4, 3]),
        (1, 0, 0.76, [0, 8, 0, 4, 3]),
        (1, 3, 0.76, [0, 8, 0, 4, 0]),
    ],
)
def test_draws_follow_the_distribution(device, temperature, top_k, top_p, weights):
    sampler, count = Sampler(5, 1, 4000, device), 4000
    sampler.prepare(Sampling(temperature, top_k, top_p, None), list(range(count)), [0] * count, 1)
    logits = torch.tensor([1.0, 8, 0, 4, 3], device=device).log().expand(count, 5)
    positions, tokens = torch.zeros(2, count, 1, dtype=torch.long, device=device)
    sampler(logits, positions, tokens, logits.new_empty(count, 1))
    shares, expected = tokens.flatten().bincount(minlength=5).cpu() / count, torch.tensor(weights) / sum(weights)
    assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().max() < 0.025


def count_prompt_tokens(model):
    counts, append = [], model._decoder.append

    def counting(slot, ids, start):
        counts.append(len(ids))
        return append(slot, ids, start)

    model._decoder.append = counting
    return counts


def test_a_stream_goes_on_from_the_cache(path, device):
    model, fresh = (load(path, device, torch.float32, context=256) for _ in range(2))
    counts, prompt = count_prompt_tokens(model), PROMPTS[1]
    answer = list(model.stream(prompt, 9))
    for ids, most in [
        ([*prompt, *answer, 3, 4], 12),
        ([*prompt, *answer, 3, 4], 1),
        (prompt[:30], 30),
        ([9, *prompt], 71),
    ]:
        counts.clear()
        assert list(model.stream(ids, 9)) == fresh.generate([ids], 9)[0] and sum(counts) <= most


@pytest.mark.parametrize("calls", range(1, 6))
def test_an_interruption_anywhere_leaves_the_model_right(path, calls):
    model = load(path, "cpu", context=256)
    longer = [*PROMPTS[1], *model.stream(PROMPTS[1], 3), 1, 2, 3]
    expected, seen = load(path, "cpu").generate([longer], 6)[0], []

    layer = model._decoder.network.branches[2]
    name = "rule" if hasattr(layer, "rule") else "heads"  # which both a prompt and a step call
    method = getattr(layer, name)

    def interrupt(*args):
        seen.append(method(*args))
        if len(seen) == calls:
            raise KeyboardInterrupt
        return seen[-1]

    setattr(layer, name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(model.stream(longer, 6))
    assert list(model.stream(longer, 6)) == expected


def test_callers_cannot_disturb_each_other(path, device):
    model = load(path, device, context=128)
    expected = model.generate(PROMPTS, 8)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate([prompt], 8)[0], PROMPTS)) == expected
    with torch.autocast(device.type, torch.float16), torch.device("meta"):
        assert model.generate(PROMPTS, 8) == expected
    stream = model.stream(PROMPTS[0], 8)
    assert next(stream) == expected[0][0]
    model.logits([1]).zero_()
    with pytest.raises(RuntimeError, match="another call has used the model"):
        next(stream)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model: model.generate([[1], []], 1),
            r"prompts\[1\] must have 1 to 15 tokens for a context of 16, got 0",
        ),
        (lambda model: model.generate([[1] * 16], 1), "for a context of 16, got 16"),
        (lambda model: model.logits([1] * 17), "ids must have 1 to 16 tokens for a context of 16, got 17"),
        (lambda model: model.logits([1, VOCABULARY]), "ids must hold ids from 0 to 299, got 300 at position 1"),
        (lambda model: model.stream(torch.tensor([-1])), "prompt must hold ids from 0 to 299, got -1"),
        (lambda model: model.generate([1, 2], 1), r"prompts\[0\] must be a list of token ids, got 1"),
        (lambda model: model.generate(["text"], 1), "must be a list of token ids, got 'text'"),
        (lambda model: model.logits(torch.ones(2)), "ids must be a list of token ids"),
        (lambda model: model.generate([[1]], -1), "max_new_tokens must be an integer of 0 or more, got -1"),
        (lambda model: model.generate([[1]], 1, temperature=torch.nan), "temperature must be .*got nan"),
        (lambda model: model.generate([[1]], 1, top_k=1.5), "top_k must be an integer of 0 or more, got 1.5"),
        (lambda model: model.generate([[1]], 1, top_p=0), "top_p must be above 0 and at most 1, got 0"),
        (lambda model: model.generate([[1]], 1, seed=-1), "seed must be an integer from 0"),
        (lambda model: model.chat([{"role": "user", "content": "x"}]), "key tokenizer.ggml.model is missing"),
    ],
)
def test_bad_arguments_are_named(files, call, message):
    with pytest.raises(ValueError, match=message):
        call(load(files["qwen3"], "cpu", context=16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context must be an integer from 2 to 536870912, got 0"),
        ({"batch": 0}, "batch must be an integer from 1"),
        ({"dtype": torch.float64}, "dtype must be .*got torch.float64"),
        ({"device": "cuda:99"}, "device must be the CPU or one of the .* GPUs here, got cuda:99"),
    ],
)
def test_bad_options_are_named(files, options, message):
    with pytest.raises(ValueError, match=message):
        load(files["qwen3"], **options)


def test_a_model_past_the_memory_is_refused_with_both_figures(files, device):
    with pytest.raises(torch.OutOfMemoryError, match=rf"needs 1099\d\d\.\d\d GB, and {device} has [\d.]+ GB"):
        load(files["qwen35"], device, torch.float32, context=2**29, batch=200)


def test_logits_that_overflow_raise(tmp_path, device):
    model = hybrid()
    model.tensors["output_norm.weight"] = torch.full([WIDTH], 1e6)
    with pytest.raises(FloatingPointError, match=r"not finite in torch\.float16"):
        load(model.write(tmp_path / "model.gguf"), device, torch.float16).generate([[1]], 3)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"ssm.time_step_rank": 5}, {}, "time_step_rank must be a multiple of 2, .*got 5"),
        ({"ssm.inner_size": 64}, {}, "inner_size must be 384, got 64"),
        ({"ssm.state_size": 12}, {}, "state_size must be a multiple of 8, from that to 256, got 12"),
        ({"ssm.conv_kernel": None}, {}, "conv_kernel is missing"),
        ({"ssm.conv_kernel": 3}, {}, r"ssm_conv1d.weight must have shape \[640, 3\], .*got \[640, 4\]"),
        ({"rope.dimension_count": 66}, {}, "dimension_count must be a multiple of 2, from that to 64, got 66"),
        ({"attention.recurrent_layers": [True]}, {}, r"recurrent_layers must be an array of 4 flags.*got \[True\]"),
        ({"full_attention_interval": 4}, {}, "tensor blk.3.attn_qkv.weight must have 768 rows"),
        ({"nextn_predict_layers": 4}, {}, "nextn_predict_layers must be an integer from 0 to 3, got 4"),
        ({}, {"blk.0.ssm_a": torch.ones(6)}, "ssm_a must hold -exp.*got 1.0"),
        (
            {},
            {"blk.0.ssm_beta_alpha.weight": torch.ones(11, WIDTH)},
            r"ssm_beta_alpha.weight must have 12 rows.*\[11, 128",
        ),
        ({}, {"blk.0.ssm_beta_alpha.weight": torch.ones(12, WIDTH)}, "ssm_beta.weight appears twice"),
        ({}, {"blk.0.ssm_conv1d.bias": torch.ones(640)}, "ssm_conv1d.bias has no place in this qwen35 model"),
    ],
)
def test_an_inconsistent_file_is_named(tmp_path, keys, tensors, message):
    model = hybrid()
    path = write(
        tmp_path / "a.gguf",
        model.keys | {f"qwen35.{key}": value for key, value in keys.items()},
        model.tensors | tensors,
    )
    with pytest.raises(ValueError, match=rf"^\S+a.gguf: .*{message}[^\n]*$"):
        load(path, "cpu")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[1].unlink(), r"part 2 of 3 is missing: there is no file \S+a-00002-of-00003.gguf"),
        (lambda parts: os.truncate(parts[2], 9999), "part a-00003-of-00003.gguf: the file is truncated"),
        (
            lambda parts: parts[1].write_bytes(parts[2].read_bytes()),
            "part a-00002-of-00003.gguf: key split.no must be 1, got 2",
        ),
    ],
)
def test_a_broken_part_is_named(tmp_path, damage, message):
    first = hybrid().write(tmp_path / "a.gguf", split_max_tensors=20)
    damage(sorted(tmp_path.iterdir()))
    with pytest.raises(ValueError, match=message):
        load(first, "cpu")
