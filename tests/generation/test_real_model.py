"""A small public model, written to GGUF with its tokenizer and template, against transformers and llama.cpp."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.gguf_files.models import gguf_name
from tilewright.generation import Tokenizer, command
from tilewright.integrations.gguf import read_metadata

from .files import write
from .test_chat import type_in
from .vocabularies import TEXTS

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original():
    try:
        folder = snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs {NAME} from the hub: {error}")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def path(original, tmp_path_factory):
    (model, tokenizer), config = original, original[0].config
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    words = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))],
        "merges": list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
    }
    keys = {"general.architecture": "llama", "tokenizer.chat_template": tokenizer.chat_template}
    keys |= {f"llama.{key}": value for key, value in sizes.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    tensors = {gguf_name(name): parameter.detach() for name, parameter in model.named_parameters()}
    for name, rows in tensors.items():
        if "attn_q." in name or "attn_k." in name:  # rows that turn together become neighbours
            tensors[name] = rows.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    path = write(tmp_path_factory.mktemp("real") / "model.gguf", keys, tensors)
    yield path
    path.unlink()


def test_it_answers_as_through_transformers(original, path, capsys, monkeypatch):
    (model, tokenizer), messages = original, []
    questions = ["What is the capital of France?", "Say it again, with an emoji \N{GRINNING FACE}"]
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
    capsys.readouterr()
    type_in(monkeypatch, "\n".join(questions).encode())
    command.main([str(path), "--max-tokens", "24", "--device", "cpu"])
    assert capsys.readouterr().out == f"{messages[1]['content']}\n{messages[3]['content']}\n"
    assert "Paris" in messages[1]["content"]


def test_its_ids_are_llama_cpps(path, llama_cpp):
    assert list(map(Tokenizer(read_metadata(path)).encode, TEXTS)) == llama_cpp.tokens(path, TEXTS)
