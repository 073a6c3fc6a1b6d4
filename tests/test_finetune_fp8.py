import re
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from finetune_fp8 import main, read_text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=64, **sizes)).save_pretrained(folder)
    return str(folder)


def test_fp8_learns_as_bf16_does(device, model, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(topics["types"], encoding="utf-8")
    options = f"--steps 40 --length 32 --rate 0.005 --recipe delayed --recipe blockwise --device {device.type}".split()
    main([str(tmp_path / "text.txt"), "--model", model, "--plot", str(tmp_path / "loss.png"), *options])
    printed = capsys.readouterr()
    bf16, *fp8 = map(float, re.findall(r"^(?:bf16|FP8 \w+) +(\S+)", printed.out, re.M))
    assert bf16 < 3.5  # it starts at 5.5
    assert fp8 == pytest.approx([bf16, bf16], rel=0.02) and bf16 not in fp8
    assert "40/40" in printed.err and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_from_windows(tmp_path):
    (tmp_path / "text.txt").write_bytes("\ufeffZürich\r\nBern\r\n".encode())
    assert read_text(tmp_path / "text.txt") == "Zürich\nBern"


@pytest.mark.parametrize(
    ("content", "length", "message"),
    [
        ("a\nZürich".encode("cp1252"), 8, "line 2: not UTF-8 text"),
        ("Bern".encode("utf-16-le"), 8, "save the file as UTF-8"),
        (b"", 8, "at least --length = 8 tokens, got 0"),
        (b"long " * 99, 65, "--length must be at most the model's 64 positions, got 65"),
    ],
    ids=["cp1252", "utf-16", "empty", "too long"],
)
def test_bad_input_names_the_cause(model, tmp_path, content, length, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "text.txt"), "--model", model, "--length", str(length)])
