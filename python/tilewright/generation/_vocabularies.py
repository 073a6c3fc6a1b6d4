"""The two ways in which GGUF files cut plain text into tokens. The tokenizers package does the merging."""

import re

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from ..integrations.gguf._metadata import Metadata

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LLAMA_3 = ["llama-bpe", "llama3", "llama-v3"]

# Byte-level tokens spell a visible byte as itself, and the others as the characters from 256 on.
_HIDDEN_BYTES = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_BYTES = {chr(byte): bytes([byte]) for byte in range(256)}
_BYTES |= {chr(256 + index): bytes([byte]) for index, byte in enumerate(_HIDDEN_BYTES)}


def _word_splitter(name: str) -> pre_tokenizers.PreTokenizer:
    """A file only names the pattern that cuts text into words."""
    if name == "gpt-2":
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _word_splitter("gpt-2")])
    letter = r"\p{L}\p{M}" if name == "qwen35" else r"\p{L}"
    words = [
        r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letter}]+",
        r"\p{N}{1,3}" if name in _LLAMA_3 else r"\p{N}",
        rf" ?[^\s{letter}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex("|".join(words)), "isolated"), as_bytes])


class ByteLevel:
    def __init__(self, keys: Metadata, texts: list[str]) -> None:
        splitter = keys.one_of(_PREFIX + "pre", ["gpt-2", "smollm", "qwen2", "qwen35", *_LLAMA_3])
        ids = {text: index for index, text in enumerate(texts)}
        merges = [merge.partition(" ")[::2] for merge in keys.list_of(_PREFIX + "merges", str)]
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"key {_PREFIX}merges joins {left!r} and {right!r}, but not all three are tokens")
        self.usually_adds_bos = splitter in _LLAMA_3
        self._merger = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter in _LLAMA_3))
        self._merger.pre_tokenizer = _word_splitter(splitter)

    def encode(self, text: str) -> list[int]:
        return self._merger.encode(text).ids

    @staticmethod
    def bytes_of(token: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in token)


class SentencePiece:
    usually_adds_bos = True

    def __init__(self, keys: Metadata, texts: list[str]) -> None:
        """The file has no merges: any two tokens that spell a third merge, in the order of its score."""
        ids, scores = {text: index for index, text in enumerate(texts)}, keys.numbers(_PREFIX + "scores", len(texts))
        merges = [
            (text[:cut], text[cut:])
            for text in sorted(ids, key=lambda text: -scores[ids[text]])
            for cut in range(1, min(len(text), 256))
            if text[:cut] in ids and text[cut:] in ids
        ]
        self._merger = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        self._prefix = " " * keys.one_of(_PREFIX + "add_space_prefix", [False, True], True)

    def encode(self, text: str) -> list[int]:
        return self._merger.encode((self._prefix + text).replace(" ", _SPACE)).ids

    @staticmethod
    def bytes_of(token: str) -> bytes:
        byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
        return bytes.fromhex(byte[1]) if byte else token.replace(_SPACE, " ").encode()
