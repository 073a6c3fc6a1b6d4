"""Model.chat, and the command."""

import io
import re
import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest
import torch

from tests.gguf_files.models import CONTEXT, small_model
from tests.gguf_files.writer import write
from tests.helpers.promises import run_python
from tilewright.generation import Model, Tokenizer, command, load

from .files import hybrid
from .test_generate import count_prompt_tokens
from .vocabularies import END, TOKENS, USER, tokenizer_keys

WORDS = Tokenizer(tokenizer_keys())
THE = TOKENS.index("the")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return small_model("qwen3", rotated=lambda name: True)


@pytest.fixture
def write_model(model, tmp_path):
    return lambda **changes: str(write(tmp_path / "model.gguf", model[1] | tokenizer_keys(**changes), model[2]))


@pytest.fixture
def hybrid_path(tmp_path):
    """Its template writes an earlier answer otherwise than the model was prompted for it, as Qwen3.5's does."""
    model = hybrid()
    model.keys |= tokenizer_keys()
    return str(model.write(tmp_path / "hybrid.gguf"))


def continuation(dense, prompt, count):
    return dense.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def type_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_a_conversation_keeps_its_cache(hybrid_path, device):
    model, fresh = (load(hybrid_path, device, torch.float32) for _ in range(2))
    counts, messages = count_prompt_tokens(model), [{"role": "system", "content": "x" * 300}]
    for turn in range(3):
        counts.clear()
        messages.append({"role": "user", "content": f"turn {turn}"})
        text = "".join(model.chat(messages, 10))
        assert text == WORDS.decode(*fresh.generate([WORDS.encode_chat(messages)], 10))
        assert (sum(counts) < 60) == (turn > 0)
        messages.append({"role": "assistant", "content": text})


@pytest.mark.parametrize("raw", [False, True])
def test_streams_what_the_dense_model_generates(model, write_model, capsys, device, raw):
    prompt = [THE] if raw else [USER, THE, END, TOKENS.index("A"), TOKENS.index(":")]
    command.main(
        [write_model(), "--max-tokens", "9", "the", "--device", device.type, "--dtype", "float32"] + ["--raw"] * raw
    )
    text, status = capsys.readouterr()
    assert text == WORDS.decode(continuation(model[0], prompt, 9)) + "\n"
    assert re.fullmatch(rf"{len(prompt)} prompt tokens .*; 8 more at [\d.]+ tokens/s\n", status)


def test_stops_at_the_end_of_a_turn(model, write_model, capsys):
    (first,) = continuation(model[0], [THE], 1)
    command.main([write_model(eot_token_id=first, template=None), "the", "--device", "cpu"])
    text, status = capsys.readouterr()
    assert text == "\n" and re.fullmatch(r"1 prompt tokens and the first new one in [\d.]+ s\n", status)


def test_sampling_stops_at_the_end_of_the_context(write_model, capsys):
    arguments = [write_model(eos_token_id=None), "x" * (CONTEXT - 6), "--raw", "--temperature", "5", "--device", "cpu"]
    runs = [command.main(arguments) or capsys.readouterr() for _ in range(2)]
    assert runs[0].out != runs[1].out
    assert all(re.search("the context of 64 tokens is full\n.*; 5 more at", run.err) for run in runs)


@pytest.mark.parametrize(
    "lines", [b"one\ntw\xc3\xb6\n", b"\xef\xbb\xbfone\r\n\r\ntw\xc3\xb6"], ids=["clean", "notepad"]
)
def test_each_line_is_a_turn(hybrid_path, capsys, monkeypatch, lines):
    type_in(monkeypatch, lines)
    command.main([hybrid_path, "--max-tokens", "6", "--system", "be brief", "--device", "cpu"])
    model, messages = load(hybrid_path, "cpu"), [{"role": "system", "content": "be brief"}]
    for text in ("one", "tw\xf6"):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": "".join(model.chat(messages, 6))})
    assert capsys.readouterr().out == f"{messages[2]['content']}\n{messages[4]['content']}\n"


def test_a_refused_turn_leaves_the_conversation_as_it_was(hybrid_path, capsys, monkeypatch):
    type_in(monkeypatch, b"x" * 99 + b"\ncaf\xe9\nthe\n")
    with pytest.raises(SystemExit, match="1"):
        command.main([hybrid_path, "--max-tokens", "2", "--context", "50", "--device", "cpu"])
    full, encoding, answered = capsys.readouterr().err.splitlines()
    assert full == "error: the conversation must have 1 to 49 tokens for a context of 50, got 103"
    assert "another encoding than UTF-8" in encoding and answered.startswith("5 prompt tokens")


def test_ctrl_c_ends_the_answer_and_not_the_program(hybrid_path, capsys, monkeypatch):
    steps, text_of = [], Model._text_of

    def interrupted(self, ids):
        def until_ctrl_c():
            for token in ids:
                steps.append(token)
                if len(steps) == 4:
                    raise KeyboardInterrupt
                yield token

        return text_of(self, until_ctrl_c())

    monkeypatch.setattr(Model, "_text_of", interrupted)
    type_in(monkeypatch, b"one\ntwo\n")
    command.main([hybrid_path, "--max-tokens", "20", "--device", "cpu"])
    assert re.findall(r"(\d+) more", capsys.readouterr().err) == ["3", "19"]


def test_a_terminal_shows_progress(write_model, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    command.main([write_model(), "the", "--max-tokens", "1", "--device", "cpu"])
    assert re.search(r"loading: +\d+%", terminal.getvalue())


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        (["x", "--max-tokens", "0"], {}, "--max-tokens must be an integer of 1 or more, got 0"),
        (["x", "--temperature", "nan"], {}, "temperature must be .*got nan"),
        (["x", "--device", "tpu"], {}, "device .*tpu"),
        ([""], {}, "the prompt must have some text"),
        (["x" * CONTEXT, "--raw"], {}, "prompt must have 1 to 63 tokens for a context of 64, got 64"),
        (["x", "--context", str(2**29), "--dtype", "float32"], {}, r"the model needs 1099\.\d+ GB"),
        (["x", "--raw", "--system", "y"], {}, "--system needs a chat template"),
        (["x"], {"pre": "tekken"}, "tokenizer.ggml.pre must be .*got 'tekken'"),
        (["x"], {"model": "bert"}, "tokenizer.ggml.model must be .*got 'bert'"),
        (["x"], {"tokens": None}, "tokenizer.ggml.tokens is missing"),
        (["x"], {"tokens": 7}, "tokenizer.ggml.tokens must be an array of str, got 7"),
        (["x"], {"token_type": [1]}, "token_type must be an array of 300 numbers"),
        (["x"], {"merges": ["q z"]}, "merges joins 'q' and 'z'"),
        (["x"], {"tokens": [*TOKENS, "extra"], "token_type": [1] * 301}, "has 301 tokens, the model only 300"),
        (["x"], {"eos_token_id": -1}, "model.gguf: key tokenizer.ggml.eos_token_id"),
        (["x"], {"template": "{% if"}, "chat template failed"),
    ],
)
def test_bad_input_gets_one_line(write_model, capsys, arguments, changes, message):
    with pytest.raises(SystemExit) as exit_info:
        command.main([write_model(**changes), *arguments])
    assert re.fullmatch(f"error: .*{message}.*", exit_info.value.code) and capsys.readouterr() == ("", "")


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["gguf", "transformers", "tokenizers", "jinja2"]))
from tilewright.generation.command import main
try:
    main([sys.argv[1], "Hello"])
except SystemExit as ended:
    print(ended.code)
"""


def test_a_missing_extra_is_named(write_model):
    assert re.fullmatch(
        r"error: .*pip install 'tilewright\[gguf\]'\n", run_python("-c", WITHOUT_THE_EXTRA, write_model())
    )


@pytest.mark.parametrize(("defaults", "shown"), [({}, "a conversation"), ({"prompt": "Why?"}, "Why?")])
def test_help(capsys, defaults, shown):
    with pytest.raises(SystemExit, match="0"):
        command.main(["--help"], **defaults)
    assert f"default: {shown}" in capsys.readouterr().out


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.gguf is no file"):
        command.main([str(tmp_path / "missing.gguf")])


def test_the_command_is_installed(pytestconfig):
    (target,) = re.findall(r'^tilewright-chat = "(.*)"', (pytestconfig.rootpath / "pyproject.toml").read_text(), re.M)
    assert EntryPoint("chat", target, "console_scripts").load() is command.main


def test_the_example_has_a_prompt_of_its_own_and_needs_no_transformers(write_model, pytestconfig):
    example = [sys.executable, "-X", "importtime", pytestconfig.rootpath / "examples/generate.py"]
    result = subprocess.run([*example, write_model(), "--max-tokens", "3"], capture_output=True, text=True, check=True)
    assert "21 prompt tokens" in result.stderr and not re.search(r"\| +transformers$", result.stderr, re.M)
