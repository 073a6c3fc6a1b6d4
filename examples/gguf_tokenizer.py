"""Builds a transformers tokenizer from a GGUF file's metadata.

transformers' own loader reads the tensor table too, and stops at the ternary types.
"""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PREFIX = "tokenizer.ggml."
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # values of token_type
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")


def required(metadata: dict[str, Any], name: str) -> Any:
    if PREFIX + name not in metadata:
        raise ValueError(f"key {PREFIX}{name} is missing")
    return metadata[PREFIX + name]


def strings(metadata: dict[str, Any], name: str) -> list[str]:
    values = required(metadata, name)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError(f"key {PREFIX}{name} must be an array of strings, got {values!r:.40}")
    return values


def for_each_token(metadata: dict[str, Any], name: str) -> list[Any]:
    values, count = required(metadata, name), len(required(metadata, "tokens"))
    if not isinstance(values, list) or len(values) != count or any(isinstance(value, str) for value in values):
        raise ValueError(f"key {PREFIX}{name} must be an array with a number for each of the {count} tokens")
    return values


def word_splitter(name: str) -> pre_tokenizers.PreTokenizer:
    """A file only names the pattern that cuts text into words."""
    if name == "gpt-2":
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), word_splitter("gpt-2")])
    if name not in ("qwen2", *LLAMA_3):
        raise ValueError(f"key {PREFIX}pre must be gpt-2, smollm, qwen2 or llama-bpe, got {name!r}")
    words = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}" if name == "qwen2" else r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex("|".join(words)), "isolated"), as_bytes])


def byte_level(metadata: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    splitter = required(metadata, "pre")
    merges = [merge.partition(" ")[::2] for merge in strings(metadata, "merges")]
    for left, right in merges:
        if not (left in ids and right in ids and left + right in ids):
            raise ValueError(f"key {PREFIX}merges joins {left!r} and {right!r}, but not all three are tokens")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter in LLAMA_3))
    if splitter == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = word_splitter(splitter)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(metadata: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    """The file has no merges: any two tokens that spell a third merge, in the order of its score."""
    scores = for_each_token(metadata, "scores")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if metadata.get(PREFIX + "add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def build_tokenizer(metadata: dict[str, Any]) -> PreTrainedTokenizerFast:
    model, tokens = required(metadata, "model"), strings(metadata, "tokens")
    if model not in ("gpt2", "llama"):
        raise ValueError(f"key {PREFIX}model must be gpt2 or llama, got {model!r}")
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = byte_level(metadata, ids) if model == "gpt2" else sentencepiece(metadata, ids)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != USER_DEFINED)
            for token, kind in zip(tokens, for_each_token(metadata, "token_type"), strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    bos, eos = (dict(enumerate(tokens)).get(metadata.get(f"{PREFIX}{role}_token_id", -1)) for role in ("bos", "eos"))
    usually_adds_bos = model == "llama" or metadata[PREFIX + "pre"] in LLAMA_3
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos,
        eos_token=eos,
        add_bos_token=bos is not None and metadata.get(PREFIX + "add_bos_token", usually_adds_bos),
        chat_template=metadata.get("tokenizer.chat_template"),
    )
