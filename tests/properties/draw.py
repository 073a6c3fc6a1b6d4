"""The random choices of one case: options, sizes, values and layouts."""

import math
import random

import torch

from tests.properties.stored import Stored

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
ALL_FLOATS = [*FLOATS, torch.float64]
INDICES = [torch.int32, torch.int64]

TILE_EDGES = [8, 16, 32, 64, 64, 128, 128, 192, 256, 256, 512, 1024]
SPECIAL_VALUES = [torch.nan, torch.inf, -torch.inf]
LARGE_FACTOR = 16


class Draw:
    """A choice that has a name is shown when the case fails, and can be fixed through a keyword."""

    def __init__(self, seed, **fixed):
        self.random, self.fixed, self.choices = random.Random(seed), fixed, {}
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        # The fastest kernels need every operand aligned, which independent choices would rarely give.
        self.aligned = self.flag("aligned")
        self.dense = self.flag("dense", 0.2)
        self.large = self.flag("large", 0.02)
        self.special = self.flag("special", 0.25)
        self.spread = self.pick("spread", ["normal"] * 4 + ["sparse", "integers", "positive"])

    def named(self, name, value):
        return self.choices.setdefault(name, self.fixed.get(name, value))

    def pick(self, name, options):
        return self.named(name, self.random.choice(options))

    def flag(self, name, chance=0.5):
        return self.named(name, self.random.random() < chance)

    def size(self, largest):
        """Zero, tiny, beside a tile's edge, or anything."""
        kind = self.random.random()
        if kind < 0.025:
            return 0
        if kind < 0.15:
            return self.random.randint(1, min(9, largest))
        edge = self.random.choice(TILE_EDGES) * self.random.choice([1, 1, 1, 2, 3, 5]) + self.random.randint(-1, 1)
        return edge if kind < 0.65 and edge <= largest else round(largest ** self.random.random())

    def sizes(self, budget, widths=(), least=1, **largest):
        """Sizes whose product is within the budget. An aligned case rounds up those named in `widths`.

        Each counts as at least `least`, which keeps every matrix of a thin product small too.
        """
        step = self.random.choice([8, 16, 16, 64]) if self.aligned else 1

        def size(name, limit):
            value = self.size(limit)
            return -(-value // step) * step if name in widths else value

        sizes = {name: size(name, limit) for name, limit in largest.items()}
        while math.prod(max(value, least) for value in sizes.values()) > budget * (LARGE_FACTOR if self.large else 1):
            name = self.random.choice(list(sizes))
            sizes[name] = min(sizes[name], size(name, largest[name]))
        return [self.named(name, value) for name, value in sizes.items()]

    def shape(self, budget, ranks):
        """The shape of a cast's or a transform's input."""
        rank = self.pick("rank", ranks)
        batch = [self.random.choice([0, *[1, 2, 3] * 10]) for _ in range(rank - 2)]
        matrix = self.sizes(budget // max(math.prod(batch), 1), ["rows", "cols"], rows=20_000, cols=40_000)
        return [*batch, *matrix][-rank:] if rank else []

    def integers(self, low, high, shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def offsets(self, segments, total):
        """A `ptr`, often with empty segments, and with entries before the first or after the last."""
        cuts = self.integers(0, total + 1, [segments + 1])
        if self.random.random() < 0.3:
            cuts -= cuts % self.random.choice(TILE_EDGES)
        cuts = cuts.sort().values
        if not self.flag("margins", 0.3):
            cuts[-1], cuts[0] = total, 0
        return cuts

    def normal(self, shape):
        return torch.randn(shape, generator=self.generator)

    def values(self, shape, dtype, scale=1.0, specials=()):
        """Near `scale` in size. A special case has a few of `specials` among them."""
        values = self.normal(shape)
        if self.spread == "sparse":
            values *= self.normal(shape) > 0.5  # zeros of both signs
        elif self.spread == "integers":
            values.round_()
        elif self.spread == "positive":  # roundings that lean one way then add up
            values.abs_()
        return self.sprinkle((values * scale).to(dtype), specials)

    def wide_values(self, shape, dtype):
        """For the casts: over many binades, with the dtype's extremes, or any bits at all."""
        if self.special and self.flag("any_bits", 0.3):
            return self.bits(shape, dtype)
        values = self.values(shape, torch.float32) * self.normal(shape).mul(3).exp()
        limits = torch.finfo(dtype)
        extremes = [-0.0, limits.max, limits.min, limits.tiny, limits.tiny * limits.eps, 448, 464, 57344, 2.0**-10]
        return self.sprinkle(values.clamp(-6e4, 6e4).to(dtype), SPECIAL_VALUES + extremes)

    def bits(self, shape, dtype):
        return self.integers(0, 256, [math.prod(shape) * dtype.itemsize], torch.uint8).view(dtype).view(shape)

    def sprinkle(self, values, specials):
        if self.special and specials and values.numel():
            for _ in range(self.random.choice([0, 1, 1, 3])):
                last = values.numel() - 1
                values.view(-1)[self.random.choice([0, last, self.random.randint(0, last)])] = self.random.choice(
                    specials
                )
        return values

    def stored(self, values, distinct=False, transposed=None, **roles):
        """The values in some layout. Unless they must stay `distinct`, it may repeat their first slice."""
        rank, choose = values.dim(), self.random.choice
        order, step, gaps, offset = list(range(rank)), 1, [0] * rank, 0
        if not self.dense:
            unit = 16 // values.itemsize if self.aligned else 1
            offset = unit * choose([0, 0, 1, 2, 3, 4, 8])
            if not (roles.get("written") and rank > 2):  # an output must be viewable as a matrix
                gaps = [unit * choose([0, 0, 0, 0, 1, 2, 8]) for _ in order]
                step = 1 if self.aligned else choose([1, 1, 1, 1, 2, 3])
                if self.random.random() < (0.06 if self.aligned else 0.3):
                    self.random.shuffle(order)
        if transposed:
            order[-2:] = order[-2:][::-1]

        strides = [0] * rank
        for dim in reversed(order):
            strides[dim] = step
            step = step * max(values.shape[dim], 1) + gaps[dim]
        if rank and not (self.dense or distinct or roles.get("written")) and self.random.random() < 0.04:
            strides[self.random.randrange(rank)] = 0
        return Stored.of(values, strides, offset, **roles)

    def tensor(self, shape, dtype, scale=1.0, specials=(), **layout):
        return self.stored(self.values(shape, dtype, scale, specials), **layout)

    def indices(self, values, **roles):
        return self.stored(values.to(self.random.choice(INDICES)), distinct=True, **roles)
