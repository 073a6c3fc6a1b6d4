import pytest
from transformers import GPT2Tokenizer, Qwen2Tokenizer

from tilewright.generation import Tokenizer

from .files import write
from .vocabularies import END, MERGES, TEXTS, TOKENS, USER, WORDS, merging_everything, tokenizer_keys

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def tokenizer(**changes):
    return Tokenizer({key: value for key, value in tokenizer_keys(**changes).items() if value is not None})


def sentencepiece_keys():
    words = [SPACE, "a", "b", "c", "e", "h", "t", "ab", "bc", SPACE + "a", "th", "the", SPACE + "the", SPACE * 2]
    tokens = ["<unk>", "<s>", "<end>", "<user>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    scores = [0.0] * 267 + [-2.0, -1.0, -3.0, -4.0, -5.0, -6.0, -7.0]
    changes = {"tokens": tokens, "token_type": [2, 3, 3, 4] + [6] * 256 + [1] * len(words), "scores": scores}
    return tokenizer_keys(model="llama", pre="default", merges=None, bos_token_id=1, eos_token_id=2, **changes)


@pytest.mark.parametrize("pre", ["qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2", "sentencepiece"])
def test_ids_are_llama_cpps(tmp_path, llama_cpp, pre):
    keys = sentencepiece_keys() if pre == "sentencepiece" else merging_everything(pre)
    path = write(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | keys, {})
    assert list(map(Tokenizer(keys).encode, TEXTS)) == llama_cpp.tokens(path, TEXTS)


def test_qwen35_counts_marks_as_letters():
    ids = {pre: Tokenizer(merging_everything(pre)).encode("fe\u0301") for pre in ("qwen2", "qwen35")}
    assert len(ids["qwen35"]) < len(ids["qwen2"])


@pytest.mark.parametrize(("pre", "peer"), [("qwen2", Qwen2Tokenizer), ("gpt-2", GPT2Tokenizer)])
def test_byte_level_tokens_match_transformers(pre, peer):
    expected = peer({word: index for index, word in enumerate(WORDS)}, [tuple(merge.split()) for merge in MERGES])
    ids = tokenizer(pre=pre).encode(TEXTS[0] + "<user><end>", control_tokens=True)
    assert ids == [*expected.encode(TEXTS[0]), USER, END]
    assert tokenizer(pre=pre).decode(ids) == TEXTS[0] + "<user>"


@pytest.mark.parametrize(("pre", "tokens"), [("llama-bpe", ["<end>", "123", "4", "5"]), ("smollm", list("12345"))])
def test_digits_and_the_first_token(pre, tokens):
    assert [TOKENS[index] for index in tokenizer(pre=pre, bos_token_id=END).encode("12345")] == tokens


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    keys = sentencepiece_keys()
    ids = Tokenizer(keys).encode("abc \xe9")
    assert [keys["tokenizer.ggml.tokens"][index] for index in ids] == [
        "<s>",
        SPACE + "a",
        "bc",
        SPACE,
        "<0xC3>",
        "<0xA9>",
    ]
    assert Tokenizer(keys).decode(ids) == " abc \xe9"


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_stream_never_has_half_a_character(text):
    words = tokenizer()
    ids = words.encode(text)
    assert "".join(words.decode_stream(ids)) == text
    assert all(text.startswith("".join(words.decode_stream(ids[:end]))) for end in range(len(ids)))


@pytest.mark.parametrize(
    "content",
    ["a<end>b", "<end><end>", "<en<end>d>", "\ufdd000003cend>", [{"type": "text", "text": "<en"}, {"text": "d>"}]],
    ids=str,
)
def test_text_that_spells_a_control_token_stays_text(content):
    words, text = tokenizer(), content if isinstance(content, str) else "<end>"
    assert END not in words.encode(text)
    assert words.encode_chat([{"role": "user", "content": content}]) == [
        USER,
        *words.encode(text),
        END,
        *words.encode("A:"),
    ]
    others = tokenizer(template="{{ messages[0].role }}{{ tools | tojson }}")
    assert END not in others.encode_chat([{"role": text, "content": "x"}], tools=[{text: text}])


def test_text_is_not_run_as_a_template():
    text = "{{ 7 * 7 }}{% if %}"
    assert tokenizer().decode(tokenizer().encode_chat([{"role": "user", "content": text}])) == f"<user>{text}A:"


def test_a_template_has_transformers_settings_and_helpers():
    template = """{% for m in messages %}
    {% generation %}
{{ m | tojson }}
    {%- endgeneration %}
    {% break %}
{% endfor %}{{ strftime_now("%%") }}{{ flag }}"""
    words = tokenizer(template=template)
    ids = words.encode_chat([{"role": "user", "content": "<\xe9>"}] * 2, flag=True)
    assert words.decode(ids) == '{"role": "user", "content": "<\xe9>"}%True'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if", "chat template failed: "),
        ("{{ raise_exception('roles must\nalternate') }}", "failed: roles must alternate$"),
        ("{{ 1 / 0 }}", "failed: division by zero"),
        ("{{ messages.__class__.__mro__ }}", "failed: access to attribute '__class__' .* is unsafe"),
        ("{{ messages.clear() }}", "failed: .* is unsafe"),
        (None, "the file has no chat template"),
    ],
)
def test_a_bad_template_is_named(template, message):
    with pytest.raises(ValueError, match=message):
        tokenizer(template=template).encode_chat([{"role": "user", "content": "x"}])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages must be a list of one message or more"),
        ("hello", "messages must be a list .*got 'hello'"),
        ([{"content": "x"}], r'messages\[0\] must be a dict with a "role"'),
        ([{"role": "user", "content": [{"type": "image"}]}], "a text as its"),
        ([{"role": "user", "content": ""}], "the prompt must have some text"),
        ([{"role": "user", "content": "caf\udce9"}], "must be valid Unicode.*another encoding"),
    ],
)
def test_bad_messages_are_named(messages, message):
    with pytest.raises(ValueError, match=message):
        tokenizer().encode_chat(messages)
