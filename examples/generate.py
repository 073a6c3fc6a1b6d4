"""Streams text from a llama or qwen3 GGUF file, and prints how many tokens it made a second."""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast, TextStreamer

from gguf_tokenizer import build_tokenizer
from options import add_device_option
from tilewright.integrations.gguf import from_gguf, read_metadata


class TimedStreamer(TextStreamer):
    """Notes when the prompt, and then each token, arrives."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())  # the value is on the CPU, so the GPU has finished it
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        encoding = sys.stdout.encoding
        super().on_finalized_text(text.encode(encoding, "replace").decode(encoding), stream_end)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?", help="default: %(default)s")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the file's chat template")
    parser.add_argument("--max-tokens", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token each time")
    add_device_option(parser)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on the CPU"
    )
    args = parser.parse_args(argv)
    if not args.model.is_file():
        parser.error(f"model must be a GGUF file, and {args.model} is no file")
    if args.max_tokens < 1:
        parser.error(f"--max-tokens must be 1 or more, got {args.max_tokens}")
    if not (args.temperature == 0 or 1e-4 <= args.temperature < math.inf):
        parser.error(f"--temperature must be 0, or finite and 0.0001 or more, got {args.temperature}")
    args.dtype = getattr(torch, args.dtype or ("bfloat16" if args.device == "cuda" else "float32"))
    return args


def encode(tokenizer: PreTrainedTokenizerFast, prompt: str, raw: bool) -> list[int]:
    if raw or tokenizer.chat_template is None:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(str(text), add_special_tokens=False)  # the template writes them


def report(prompt_tokens: int, times: list[float]) -> str:
    start, first, *later = times
    line = f"{prompt_tokens} prompt tokens and the first new one in {first - start:.2f} s"
    return f"{line}; {len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s" if later else line


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        model: Any = from_gguf(args.model, args.device, args.dtype)
        tokenizer = build_tokenizer(read_metadata(args.model))
        if len(tokenizer) > model.config.vocab_size:
            raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, the model only {model.config.vocab_size}")
        prompt = encode(tokenizer, args.prompt, args.raw)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except TemplateError as error:
        sys.exit(f"error: the file's chat template failed: {error}. --raw does without it")
    context = model.config.max_position_embeddings
    if not 0 < len(prompt) < context:
        sys.exit(f"error: the prompt must have 1 to {context - 1} tokens, got {len(prompt)}")

    ids, streamer = torch.tensor([prompt], device=args.device), TimedStreamer(tokenizer)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(args.max_tokens, context - len(prompt)),
        pad_token_id=0,  # one sequence is never padded
        streamer=streamer,
        **({"do_sample": True, "temperature": args.temperature} if args.temperature else {}),
    )
    print(report(len(prompt), streamer.times), file=sys.stderr)


if __name__ == "__main__":
    main()
