"""The tokens that end generation. Files name few of them, so llama.cpp knows the rest by their text."""

from ._metadata import Metadata

_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEXTS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>", "<eos>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's
}
# Beside one of these pairs, <|end|> only ends a part of a turn.
_OWN_ENDINGS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def token_id(metadata: Metadata, role: str, vocabulary: int) -> int | None:
    return metadata.integer(f"tokenizer.ggml.{role}_token_id", 0, vocabulary - 1, None)


def stop_tokens(metadata: Metadata, vocabulary: int) -> list[int]:
    tokens = metadata.list_of("tokenizer.ggml.tokens", str, [])[:vocabulary]
    by_text = {text: index for index, text in enumerate(tokens) if text in _TEXTS}
    if any(pair <= by_text.keys() for pair in _OWN_ENDINGS):
        by_text.pop("<|end|>", None)
    named = (token_id(metadata, role, vocabulary) for role in _ROLES)
    return [token for token in dict.fromkeys([*named, *by_text.values()]) if token is not None]
