"""Feeds prompts to the network in pieces, and then its own tokens, a CUDA graph for each step."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.torch_private import foreach_zero_
from ._network import Network
from ._sampling import Sampler
from ._step import Step

# Enough for the GEMMs' best speed. The activations' memory grows with them.
PIECE_TOKENS = {"cuda": 2048, "cpu": 512}


class Decoder:
    """Its methods are called inside `running`. A sequence has a slot of the caches."""

    def __init__(self, network: Network) -> None:
        self.network, device, batch = network, network.device, network.batch
        self.next_logits = Step(network)
        self.sampler = Sampler(network.sizes.vocabulary, network.context, batch, device)
        # Each sequence's newest token, which the caches do not hold yet, and its position.
        self._choices = torch.zeros(2, batch, 1, dtype=torch.long, device=device)  # one copy takes both to the host
        self._tokens, self._largest = self._parts(self._choices)
        self._positions = torch.zeros_like(self._tokens)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        if self._stream is not None:
            self._pool = torch.cuda.graph_pool_handle()
            self._pinned = torch.zeros_like(self._choices, device="cpu", pin_memory=True)
            torch.cuda.synchronize(device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The caller's stream, autocast and default device have no say in here."""
        on_own_stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with torch.inference_mode(), torch.autocast(self.network.device.type, enabled=False), on_own_stream:
            yield

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def append(self, slot: int, ids: list[int], start: int) -> Iterator[Tensor]:
        """Yields what the head reads, for each piece. A `start` of 0 begins a new sequence."""
        network, device = self.network, self.network.device
        if start == 0 and (states := network.recurrent_states(slot)):
            foreach_zero_(states)
        tokens, step = torch.tensor([ids], dtype=torch.long, device=device), PIECE_TOKENS[device.type]
        positions = torch.arange(start, start + len(ids), device=device)[None]
        for first in range(0, len(ids), step):
            end = min(first + step, len(ids))
            yield network(tokens[:, first:end], slice(slot, slot + 1), positions[:, first:end], start + end, None)[0]

    def last_logits(self, slot: int, ids: list[int], start: int) -> Tensor:
        """Appends the end of a prompt."""
        for piece in self.append(slot, ids, start):
            last = piece[-1:]
        self._positions[slot] = start + len(ids)
        return self.network.head(last)

    def choose(self, logits: Tensor) -> None:
        count = len(logits)
        self.sampler(logits, self._positions[:count], self._tokens[:count], self._largest[:count])

    def tokens(self, count: int, steps: int) -> Iterator[list[int]]:
        """The chosen tokens of the first `count` sequences, and then those of further steps.

        A GPU begins the next step before the host sees a token, so that it never waits for the host.
        """
        for left in reversed(range(steps)):
            if self._stream is None:
                yield self._chosen(self._choices, count)
                if left:
                    self._step(count)
                continue
            self._pinned.copy_(self._choices, non_blocking=True)
            copied = self._stream.record_event()
            if left:
                self._replay_step(count)
            copied.synchronize()
            yield self._chosen(self._pinned, count)

    def _parts(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and the largest logit beside which each was chosen. `torch.max` needs equal strides."""
        return choices[0], choices[1].flatten().view(self.network.dtype)[: self.network.batch, None]

    def _chosen(self, choices: Tensor, count: int) -> list[int]:
        """With -1 after logits that are not finite."""
        tokens, largest = self._parts(choices)
        return tokens.where(largest.isfinite(), -1)[:count, 0].tolist()

    def _step(self, count: int) -> None:
        positions = self._positions[:count]
        logits = self.next_logits(self._tokens[:count], positions)
        positions.add_(1).clamp_(max=self.network.context - 1)  # a full sequence treads water until the others end
        self.choose(logits)

    def _replay_step(self, count: int) -> None:
        """The first step of a kind runs by itself, which loads its kernels. Capturing it then runs nothing."""
        if graph := self._graphs.get((count, self.sampler.is_greedy)):
            return graph.replay()
        self._step(count)
        if os.environ.get("TILEWRIGHT_CHECK") != "1":  # its checks wait for the GPU
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self._step(count)
            self._graphs[count, self.sampler.is_greedy] = graph
