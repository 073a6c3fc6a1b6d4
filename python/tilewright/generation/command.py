"""Streams an answer from a GGUF file or, without a prompt, holds a conversation. Ctrl-C ends an answer."""

import argparse
import contextlib
import io
import os
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from ..integrations.gguf._errors import explained_errors
from ._checks import check_integer, usable_device
from ._model import Model
from ._sampling import Sampling
from ._tokenizer import Tokenizer

USUAL_CONTEXT = 8192


def parse_arguments(argv: list[str] | None, defaults: dict[str, Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, or any part of a split one")
    parser.add_argument("prompt", nargs="?", help=f"default: {defaults.get('prompt', 'a conversation')}")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the file's chat template")
    parser.add_argument(
        "--max-tokens", type=int, help=f"of an answer; default: {defaults.get('max_tokens', 'no limit')}"
    )
    parser.add_argument("--context", type=int, help=f"default: {USUAL_CONTEXT} tokens beyond the prompt")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token each time")
    parser.add_argument("--top-k", type=int, default=0, help="draw from so many tokens; default: all")
    parser.add_argument("--top-p", type=float, default=1.0, help="and from this share of the probability; default: 1")
    parser.add_argument("--seed", type=int, help="default: another on each run")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on the CPU"
    )
    parser.set_defaults(**defaults)
    args = parser.parse_intermixed_args(argv)
    if not args.model.is_file():
        raise ValueError(f"model must be a GGUF file, and {args.model} is no file")
    if args.max_tokens is not None:
        check_integer("--max-tokens", args.max_tokens, 1)
    if args.context is not None:
        check_integer("--context", args.context, 2, 1 << 29)
    args.sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    args.messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    return args


def load_model(args: argparse.Namespace) -> Model:
    """What is wrong with the prompt shows before the weights are read."""
    device = usable_device(args.device)
    with explained_errors(args.model):
        from tqdm import tqdm

        from ..integrations.gguf._architecture import read_architecture
        from ..integrations.gguf._weights import Weights
        from ._building import build_model

        weights = Weights(args.model, device)
        sizes = read_architecture(weights.metadata, weights.stored)
        tokenizer = Tokenizer(weights.metadata, sizes.vocabulary)
    args.raw = args.raw or tokenizer.chat_template is None
    if args.raw and args.messages:
        raise ValueError("--system needs a chat template, got --raw or a file without one")
    if args.prompt == "":
        raise ValueError("the prompt must have some text, got an empty one")
    messages = [*args.messages, {"role": "user", "content": args.prompt}]
    length = (
        0
        if args.prompt is None
        else len(tokenizer.encode(args.prompt) if args.raw else tokenizer.encode_chat(messages))
    )
    room = USUAL_CONTEXT if args.prompt is None else args.max_tokens or USUAL_CONTEXT
    context = args.context or max(min(length + room, sizes.context), 2)
    if length >= context:
        raise ValueError(f"the prompt must have 1 to {context - 1} tokens for a context of {context}, got {length}")

    total = sum(tensor.rows.nbytes for tensor in weights.stored.values())
    with (
        explained_errors(args.model),
        tqdm(desc="loading", total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar,
    ):
        model = build_model(weights, args.dtype and getattr(torch, args.dtype), context, 1, bar.update)
    model.tokenizer = tokenizer
    return model


def print_answer(model: Model, prompt_tokens: int, tokens: Generator[int, None, None]) -> str:
    times, pieces = [time.perf_counter()], []

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    with (
        warnings.catch_warnings(record=True) as notes,
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(tokens),
    ):
        warnings.simplefilter("always", UserWarning)
        for piece in model._text_of(timed()):
            pieces.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    for note in notes:
        print(note.message, file=sys.stderr)
    if len(times) > 1:
        line = f"{prompt_tokens} prompt tokens and the first new one in {times[1] - times[0]:.2f} s"
        later = len(times) - 2
        print(
            f"{line}; {later} more at {later / (times[-1] - times[1]):.1f} tokens/s" if later else line, file=sys.stderr
        )
    return "".join(pieces)


def answer(model: Model, args: argparse.Namespace, text: str) -> None:
    """Adds the turn to the conversation, unless it is refused."""
    if args.raw:
        ids = model._prompt("the prompt", model.tokenizer.encode(text))
        print_answer(model, len(ids), model._stream(ids, len(ids), args.max_tokens, args.sampling))
        return
    messages = [*args.messages, {"role": "user", "content": text}]
    reply = print_answer(model, *model._answer(messages, args.max_tokens, args.sampling, {}))
    args.messages = [*messages, {"role": "assistant", "content": reply}]


def converse(model: Model, args: argparse.Namespace) -> bool:
    """A turn for each line, until Ctrl-D. Returns whether every one was answered."""
    is_terminal, all_answered = sys.stdin.isatty(), True
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
        print("Ctrl-C ends an answer, and Ctrl-D the conversation.", file=sys.stderr)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        try:
            if text := input("> " if is_terminal else "").strip():
                answer(model, args, text)
        except EOFError:
            return all_answered
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print()
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            all_answered = False


def main(argv: list[str] | None = None, **defaults: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal need not know every character
    try:
        args = parse_arguments(argv, defaults)
        model = load_model(args)
        if args.prompt is not None:
            answer(model, args, args.prompt)
        elif not converse(model, args):
            sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough, and Python would flush once more
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, RuntimeError, ArithmeticError, MemoryError, ImportError) as error:
        sys.exit(f"error: {str(error).partition(chr(10))[0] or repr(error)}")


if __name__ == "__main__":
    main()
