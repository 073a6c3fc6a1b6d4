import re

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import GPT2Tokenizer, Qwen2Tokenizer

import generate
from gguf_tokenizer import SPACE, build_tokenizer
from tests.gguf_files.models import CONTEXT, VOCABULARY, small_model
from tests.gguf_files.writer import write

TEXT = "It's 2024, the THEN  caf\xe9's\n\n  theme: 12345 \N{SNOWMAN}!"
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}{{ 'A:' if add_generation_prompt }}"
MERGES = ["t h", "th e", "\u0120 the", "1 2", "12 3", "123 4", "' s", "\u010a \u010a", "\u0120 \u0120", ": \u0120"]
WORDS = sorted(pre_tokenizers.ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in MERGES]
TOKENS = [*WORDS, "<user>", "<end>", *(f"[PAD{index}]" for index in range(VOCABULARY - len(WORDS) - 2))]
USER, END = len(WORDS), len(WORDS) + 1


def tokenizer_keys(template=TEMPLATE, **changes):
    kinds = [1] * len(WORDS) + [4, 3] + [5] * (VOCABULARY - END - 1)
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": TOKENS, "token_type": kinds, "merges": MERGES}
    keys |= {"eos_token_id": END, **changes}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return small_model("qwen3", rotated=lambda name: True)


@pytest.fixture
def write_model(model, tmp_path):
    return lambda **changes: str(write(tmp_path / "model.gguf", model[1] | tokenizer_keys(**changes), model[2]))


@pytest.mark.parametrize(("pre", "peer"), [("qwen2", Qwen2Tokenizer), ("gpt-2", GPT2Tokenizer)])
def test_byte_level_tokens_match_transformers(pre, peer):
    expected = peer({word: index for index, word in enumerate(WORDS)}, [tuple(merge.split()) for merge in MERGES])
    tokenizer = build_tokenizer(tokenizer_keys(pre=pre))
    ids = tokenizer.encode(TEXT + "<user><end>")
    assert ids == [*expected.encode(TEXT), USER, END]
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT + "<user>"


@pytest.mark.parametrize(("pre", "tokens"), [("llama-bpe", ["<end>", "123", "4", "5"]), ("smollm", list("12345"))])
def test_digits_and_the_first_token(pre, tokens):
    ids = build_tokenizer(tokenizer_keys(pre=pre, bos_token_id=END)).encode("12345")
    assert [TOKENS[index] for index in ids] == tokens


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<s>", "<0xC3>", "<0xA9>", SPACE, "a", "b", "c", "ab", "bc", SPACE + "a"]
    changes = {"tokens": tokens, "token_type": [3, 6, 6] + [1] * 7, "scores": [0] * 7 + [-2, -1, -3]}
    tokenizer = build_tokenizer(tokenizer_keys(model="llama", bos_token_id=0, eos_token_id=0, **changes))
    ids = tokenizer.encode("abc \xe9")
    assert [tokens[index] for index in ids] == ["<s>", SPACE + "a", "bc", SPACE, "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == " abc \xe9"


def continuation(dense, prompt, count):
    return dense.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("raw", [False, True])
def test_streams_what_the_dense_model_generates(model, write_model, capsys, device, raw):
    prompt = [TOKENS.index("the")] if raw else [USER, TOKENS.index("the"), END, TOKENS.index("A"), TOKENS.index(":")]
    options = ["--max-tokens", "9", "--device", device.type, "--dtype", "float32"] + ["--raw"] * raw
    generate.main([write_model(), "the", *options])
    text, status = capsys.readouterr()
    assert text == build_tokenizer(tokenizer_keys()).decode(continuation(model[0], prompt, 9)) + "\n"
    assert re.search(rf"{len(prompt)} prompt tokens .*; 8 more at [\d.]+ tokens/s\n$", status) and status.isascii()


def test_stops_at_the_end_of_a_turn(model, write_model, capsys):
    (first,) = continuation(model[0], [TOKENS.index("the")], 1)
    generate.main([write_model(eot_token_id=first, template=None), "the", "--device", "cpu"])
    assert re.search(r"1 prompt tokens and the first new one in [\d.]+ s\n$", capsys.readouterr().err)


def test_sampling_stops_at_the_end_of_the_context(write_model, capsys):
    arguments = [write_model(eos_token_id=None), "x" * (CONTEXT - 6), "--raw", "--temperature", "5", "--device", "cpu"]
    runs = [generate.main(arguments) or capsys.readouterr() for _ in range(2)]
    assert runs[0].out != runs[1].out and all("; 5 more at" in run.err for run in runs)


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        (["--max-tokens", "0"], {}, "--max-tokens must be 1 or more, got 0"),
        (["--temperature", "nan"], {}, "--temperature must be .*got nan"),
        (["", "--raw"], {}, "prompt must have 1 to 63 tokens, got 0"),
        (["x" * CONTEXT, "--raw"], {}, "prompt must have 1 to 63 tokens, got 64"),
        ([], {"pre": "tekken"}, "tokenizer.ggml.pre must be .*got 'tekken'"),
        ([], {"model": "bert"}, "tokenizer.ggml.model must be .*got 'bert'"),
        ([], {"tokens": None}, "tokenizer.ggml.tokens is missing"),
        ([], {"tokens": 7}, "tokenizer.ggml.tokens must be an array of str, got 7"),
        ([], {"token_type": [1]}, "token_type must be an array with a number for each of the 300 tokens"),
        ([], {"merges": ["q z"]}, "merges joins 'q' and 'z'"),
        ([], {"tokens": [*TOKENS, "extra"], "token_type": [1] * 301}, "has 301 tokens, the model only 300"),
        ([], {"eos_token_id": -1}, "model.gguf: key tokenizer.ggml.eos_token_id"),
        ([], {"template": "{% if"}, "chat template failed"),
    ],
)
def test_bad_input_is_named(write_model, capsys, arguments, changes, message):
    with pytest.raises(SystemExit) as exit_info:
        generate.main([write_model(**changes), *arguments])
    text, status = capsys.readouterr()
    assert re.search(message, f"{exit_info.value.code}{status}") and not text


def test_a_missing_file_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        generate.main([str(tmp_path / "missing.gguf")])
    assert "missing.gguf is no file" in capsys.readouterr().err
