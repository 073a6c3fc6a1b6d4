"""Chooses tokens on the device, from settings that a CUDA graph reads when it is replayed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._checks import check_integer

# Weights are summed as integers, whose sums have the same bits in any order. These stay exact in float64 too.
_LIKELIEST_WEIGHT = 2.0**32


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise ValueError(f"temperature must be a finite number of 0 or more, got {self.temperature!r}")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        check_integer("top_k", self.top_k, 0)
        if self.seed is not None:
            check_integer("seed", self.seed, 0, 2**64 - 1)

    def seeds(self, prompts: int) -> list[int]:
        """One for each prompt, so that its draws depend on neither the batch nor the device."""
        if not self.temperature:
            return [0] * prompts
        generator = None if self.seed is None else torch.Generator().manual_seed(int(self.seed))
        return torch.randint(2**32, [prompts], generator=generator, device="cpu").tolist()


class Sampler:
    def __init__(self, vocabulary: int, context: int, batch: int, device: torch.device) -> None:
        self.is_greedy = True
        self._ranks = torch.arange(vocabulary, device=device)
        self._settings = torch.zeros(3, 1, dtype=torch.float64, device=device)
        self._draws = torch.zeros(batch, context, dtype=torch.float64, device=device)  # by position

    def prepare(self, sampling: Sampling, seeds: list[int], starts: list[int], count: int) -> None:
        """For `count` tokens from each of the sequences' `starts`."""
        self.is_greedy = not sampling.temperature
        if self.is_greedy:
            return
        top_k = min(sampling.top_k or len(self._ranks), len(self._ranks))
        settings = [[sampling.temperature], [top_k], [sampling.top_p]]
        self._settings.copy_(torch.tensor(settings, dtype=torch.float64, device="cpu"))
        for row, seed, start in zip(self._draws, seeds, starts, strict=False):
            draws, generator = row[start : start + count], torch.Generator().manual_seed(seed)
            draws.copy_(torch.rand(len(draws), generator=generator, dtype=torch.float64, device="cpu"))

    def __call__(self, logits: Tensor, positions: Tensor, tokens: Tensor, largest: Tensor) -> None:
        """Writes each row's token for its position, and its largest logit. All but `logits` are [sequences, 1]."""
        if self.is_greedy:
            torch.max(logits, 1, keepdim=True, out=(largest, tokens))
            return
        temperature, top_k, top_p = self._settings
        ranked, order = logits.sort(dim=1, descending=True, stable=True)
        largest.copy_(ranked[:, :1])
        weights = ((ranked.double() - largest) / temperature).exp() * _LIKELIEST_WEIGHT
        totals = (weights.long() * (self._ranks < top_k)).cumsum(1)

        def first_above(amount: Tensor) -> Tensor:
            return torch.searchsorted(totals, amount.long(), right=True).clamp(max=len(self._ranks) - 1)

        kept = totals.gather(1, first_above((top_p * totals[:, -1:]).ceil() - 1))
        torch.gather(order, 1, first_above(self._draws.gather(1, positions) * kept), out=tokens)
