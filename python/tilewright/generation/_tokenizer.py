"""Between text and token ids, as llama.cpp goes, from a file's metadata."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..integrations.gguf._metadata import Metadata
from ._checks import token_ids

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the values of token_type

# While a template runs, this noncharacter and a code point stand for the start of a control token in users' text.
_ESCAPE = "\ufdd0"
_ESCAPED = re.compile(_ESCAPE + "([0-9a-fA-F]{6})")


class Tokenizer:
    """Byte-level BPE or SentencePiece. ``metadata`` is that of :func:`tilewright.integrations.gguf.read_metadata`."""

    def __init__(self, metadata: Mapping[str, Any], vocabulary: int | None = None) -> None:
        from ._vocabularies import ByteLevel, SentencePiece

        keys = Metadata()
        keys.update(metadata)
        family = ByteLevel if keys.one_of(PREFIX + "model", ["gpt2", "llama"]) == "gpt2" else SentencePiece
        self._texts = texts = keys.list_of(PREFIX + "tokens", str)
        if vocabulary is not None and len(texts) > vocabulary:
            raise ValueError(f"the tokenizer has {len(texts)} tokens, the model only {vocabulary}")
        self._size = vocabulary or len(texts)
        self._kinds = keys.numbers(PREFIX + "token_type", len(texts), [NORMAL] * len(texts))
        self._words = family(keys, texts)

        def ids_of(*kinds: int) -> dict[str, int]:
            return {text: id for id, text in enumerate(texts) if text and self._kinds[id] in kinds}

        self._whole = ids_of(UNKNOWN, CONTROL, USER_DEFINED)  # which are found before the text is cut into words
        self._any_whole, self._user_defined = _any_of(self._whole), _any_of(ids_of(USER_DEFINED))
        self._control_starts = re.compile(f"(?={_any_of([*ids_of(UNKNOWN, CONTROL), _ESCAPE]).pattern})(?s:.)")
        self._bos, self._eos = (
            keys.integer(f"{PREFIX}{role}_token_id", 0, len(texts) - 1, None) for role in ("bos", "eos")
        )
        self._adds_bos = keys.one_of(PREFIX + "add_bos_token", [False, True], self._words.usually_adds_bos)
        self.chat_template: str | None = keys.checked(
            "tokenizer.chat_template", "text", lambda text: type(text) is str, None
        )

    def __len__(self) -> int:
        return len(self._texts)

    def encode(self, text: str, add_bos: bool = True, control_tokens: bool = False) -> list[int]:
        """The ids of ``text``, behind the token that starts a sequence if the model has one.

        Args:
            control_tokens: Reads text such as ``<|im_end|>`` as that token. Only for text that you trust.
        """
        ids = self._encode(_checked("text", text), self._any_whole if control_tokens else self._user_defined)
        return [self._bos, *ids] if add_bos and self._adds_bos and self._bos is not None else ids

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation, by the file's chat template. Only the template can write a control token."""
        from ._template import checked_messages, render

        if self.chat_template is None:
            raise ValueError(
                "the file has no chat template (key tokenizer.chat_template), so it can only continue text"
            )
        context = self._escaped({**variables, "messages": checked_messages(messages)})
        for name, token in (("bos_token", self._bos), ("eos_token", self._eos)):
            context[name] = "" if token is None else self._texts[token]
        text = render(self.chat_template, context | {"add_generation_prompt": add_generation_prompt})
        return self._encode(_checked("the conversation", text), self._any_whole, escaped=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without control tokens."""
        return "".join(self.decode_stream(token_ids("ids", ids, self._size)))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The same piece by piece. The bytes of a character that several tokens share are held until it is whole."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in ids:
            if text := decoder.decode(self._bytes_of(*token_ids("ids", [token], self._size))):
                yield text
        # What is left is half a character, cut off by the end of the answer.

    def _bytes_of(self, token: int) -> bytes:
        kind = self._kinds[token] if token < len(self._kinds) else UNUSED
        if kind in (NORMAL, BYTE):
            return self._words.bytes_of(self._texts[token])
        return self._texts[token].encode() if kind == USER_DEFINED else b""

    def _encode(self, text: str, whole: re.Pattern[str], escaped: bool = False) -> list[int]:
        ids = []
        for index, part in enumerate(whole.split(text)):
            if index % 2:
                ids.append(self._whole[part])
            elif part:
                ids += self._words.encode(_ESCAPED.sub(lambda found: chr(int(found[1], 16)), part) if escaped else part)
        return ids

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_starts.sub(lambda found: f"{_ESCAPE}{ord(found[0]):06x}", value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list | tuple) else value


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest first. Without any it matches nothing."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def _checked(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a str, got {type(text).__name__}")
    if found := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{name} must be valid Unicode, got {found[0]!a}: was it read in another encoding than UTF-8?")
    return text
