"""What users call: logits, generation and chat, over one decoder and its caches."""

import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..ops.torch_private import foreach_copy_
from ._checks import check_integer, token_ids
from ._sampling import Sampling
from ._tokenizer import Tokenizer

if TYPE_CHECKING:  # it needs the extra, whose absence `load` explains
    from ._decoder import Decoder


class Model:
    """A language model with its caches. :func:`load` makes one. Calls from several threads take turns.

    Attributes:
        context: The most tokens of a prompt and its answer together.
        batch: How many prompts are decoded side by side.
        vocabulary: The number of token ids.
        stop_tokens: The ids that end an answer. Clear it to generate past them.
    """

    def __init__(self, decoder: "Decoder", metadata: dict[str, Any]) -> None:
        network = decoder.network
        self.device, self.dtype, self.context, self.batch = (
            network.device,
            network.dtype,
            network.context,
            network.batch,
        )
        self.vocabulary, self.stop_tokens = network.sizes.vocabulary, set(network.sizes.stop_tokens)
        self._decoder, self._metadata, self._lock, self._calls = decoder, metadata, threading.RLock(), 0
        # The tokens that a stream may go on from. Attention's cache serves for any start of them, and the saved
        # recurrent states only for the whole.
        self._cached: list[int] = []
        self._saved_states: list[Tensor] = []

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """From the file's metadata."""
        return Tokenizer(self._metadata, self.vocabulary)

    def logits(self, ids: Iterable[int]) -> Tensor:
        """``[T, vocabulary]`` in float32, on the model's device: row ``t`` scores the token after ``ids[t]``."""
        prompt, decoder = self._prompt("ids", ids, room=0), self._decoder
        result = torch.empty(len(prompt), self.vocabulary, dtype=torch.float32, device=self.device)
        if result.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()  # the memory's last user may still be at work
        with self._lock, decoder.running():
            self._begin_call()
            row = 0
            for piece in decoder.append(0, prompt, 0):
                result[row : row + len(piece)] = decoder.network.head(piece)
                row += len(piece)
            decoder.wait()
        return result

    def generate(
        self,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[list[int]]:
        """The new ids of each prompt, up to and with its stop token. A full context ends them too, with a warning.

        Args:
            prompts: Lists of ids, of any lengths. More than ``batch`` take turns.
            temperature: 0 takes the likeliest token each time.
            top_k: Draws from so many of the likeliest tokens, or with 0 from all.
            top_p: Of those, draws from the fewest that have this share of the probability.
            seed: None takes one from torch's generator.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        check_integer("max_new_tokens", max_new_tokens, 0)
        checked = [self._prompt(f"prompts[{index}]", ids) for index, ids in enumerate(prompts)]
        answers: list[list[int]] = [[] for _ in checked]
        seeds = sampling.seeds(len(checked))
        with self._lock, self._decoder.running():
            self._begin_call()
            for first in range(0, len(checked) if max_new_tokens else 0, self.batch):
                turn = slice(first, first + self.batch)
                logits = [self._decoder.last_logits(slot, ids, 0) for slot, ids in enumerate(checked[turn])]
                for slot, token in self._decode(checked[turn], logits, max_new_tokens, sampling, seeds[turn]):
                    answers[first + slot].append(token)
        return answers

    def stream(
        self,
        prompt: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """:meth:`generate` for one prompt, id by id. It reuses the cache as far as the last stream's tokens recur."""
        ids = self._prompt("prompt", prompt)
        return self._stream(ids, len(ids), max_new_tokens, Sampling(temperature, top_k, top_p, seed))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        **variables: Any,
    ) -> Iterator[str]:
        """Yields the answer's text as it comes, in whole characters. The next turn reuses the cache.

        Args:
            messages: Each has a ``role`` and a ``content``.
            variables: For the chat template, such as ``enable_thinking=False``.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        return self._text_of(self._answer(messages, max_new_tokens, sampling, variables)[1])

    def _answer(
        self, messages: Sequence[Mapping[str, Any]], limit: int | None, sampling: Sampling, variables: dict[str, Any]
    ) -> tuple[int, Generator[int, None, None]]:
        """The prompt's length, and the new ids."""
        ids = self._prompt("the conversation", self.tokenizer.encode_chat(messages, **variables))
        # The template may write this answer otherwise in the next turn, such as without its reasoning.
        settled = self.tokenizer.encode_chat(messages, add_generation_prompt=False, **variables)
        return len(ids), self._stream(ids, _shared_length(ids, settled), limit, sampling)

    def _text_of(self, ids: Iterable[int]) -> Iterator[str]:
        return self.tokenizer.decode_stream(token for token in ids if token not in self.stop_tokens)

    def _prompt(self, name: str, ids: Iterable[int], room: int = 1) -> list[int]:
        values = token_ids(name, ids, self.vocabulary)
        if not 0 < len(values) <= self.context - room:
            raise ValueError(
                f"{name} must have 1 to {self.context - room} tokens for a context of {self.context}, got {len(values)}"
            )
        return values

    def _begin_call(self) -> list[int]:
        """Returns the cached tokens. They are forgotten, since a call may be interrupted anywhere."""
        self._calls += 1
        cached, self._cached = self._cached, []
        return cached

    def _stream(
        self, ids: list[int], settled: int, limit: int | None, sampling: Sampling
    ) -> Generator[int, None, None]:
        """The first `settled` ids are expected to begin the next prompt too."""
        limit = self.context if limit is None else limit
        check_integer("max_new_tokens", limit, 0)
        seeds = sampling.seeds(1)

        def steps() -> Generator[int, None, None]:
            if not limit:
                return
            with self._lock, self._decoder.running():
                logits, call = self._resume(ids, min(settled, len(ids) - 1)), self._calls
            tokens = self._decode([ids], [logits], limit, sampling, seeds)
            previous: list[int] = []
            try:
                while True:
                    with self._lock, self._decoder.running():
                        if call != self._calls:
                            raise RuntimeError("another call has used the model since this answer began")
                        if (chosen := next(tokens, None)) is None:
                            return
                        if not self._saved_states:
                            self._cached += previous
                    previous = [chosen[1]]
                    yield chosen[1]
            finally:
                tokens.close()

        return steps()

    def _resume(self, ids: list[int], settled: int) -> Tensor:
        """Brings the first slot to the end of `ids`, and returns the last logits."""
        decoder, cached = self._decoder, self._begin_call()
        states, start = decoder.network.recurrent_states(0), _shared_length(cached, ids[:-1])
        if not states:
            logits, self._cached = decoder.last_logits(0, ids[start:], start), ids.copy()
            return logits
        if start == len(cached) > 0:
            foreach_copy_(states, self._saved_states)
        else:
            start = 0
        settled = max(settled, start)
        for _ in decoder.append(0, ids[start:settled], start):
            pass
        self._saved_states = self._saved_states or [torch.empty_like(state) for state in states]
        foreach_copy_(self._saved_states, states)
        self._cached = ids[:settled]
        return decoder.last_logits(0, ids[settled:], settled)

    def _decode(
        self, prompts: list[list[int]], logits: list[Tensor], limit: int, sampling: Sampling, seeds: list[int]
    ) -> Generator[tuple[int, int], None, None]:
        """Each new token, with its prompt's slot."""
        decoder, starts = self._decoder, [len(ids) for ids in prompts]
        counts = {slot: min(limit, self.context - start) for slot, start in enumerate(starts)}
        decoder.sampler.prepare(sampling, seeds, starts, max(counts.values()))
        decoder.choose(torch.cat(logits))
        try:
            for step, tokens in enumerate(decoder.tokens(len(prompts), max(counts.values())), 1):
                for slot, count in list(counts.items()):
                    if tokens[slot] < 0:
                        raise FloatingPointError(
                            f"the logits are not finite in {self.dtype}: the weights or a sum overflow"
                        )
                    if step == count or tokens[slot] in self.stop_tokens:
                        del counts[slot]
                    if step == count < limit and tokens[slot] not in self.stop_tokens:
                        warnings.warn(
                            f"the answer is cut short: the context of {self.context} tokens is full", stacklevel=3
                        )
                    yield slot, tokens[slot]
                if not counts:
                    return
        finally:
            decoder.wait()  # for the step that was begun in advance


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
