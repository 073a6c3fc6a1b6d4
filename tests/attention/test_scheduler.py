"""The GPU's tile scheduler and planner, on the host."""

import random
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise, product

import pytest
import torch

import tilewright as tw
from tilewright._explain import overridden
from tilewright._info import host_module

from .reference import band, cumulative, random_ranges, within_ranges

HOST = host_module()
Schedule = HOST.attention.Schedule


def padded(batch, queries, keys, heads=(1, 1), window=(-1, -1), dim=128, starts=(), ends=(), per_query=False):
    sizes = (batch, queries, keys, *heads, dim, batch, queries, keys)
    return HOST.attention.Layout(sizes, False, window, [], starts, ends, per_query)


def packed(cu_q, cu_k, heads, window, spare):
    queries, keys = cu_q[-1] + spare, cu_k[-1] + spare
    sizes = (1, queries, keys, *heads, 128, len(cu_q) - 1, queries, keys)
    return HOST.attention.Layout(sizes, False, window, cu_q, cu_k, [], False)


def schedules(layout, descending=-1):
    return HOST.attention.schedules(layout, tw.H100.multiprocessors, tw.H100.l2_bytes, descending)


def explained(batch, queries, keys, heads, window=(-1, -1), dim=128):
    q, k = (
        torch.empty(batch, *shape, dim, dtype=torch.bfloat16, device="meta")
        for shape in zip((queries, keys), heads, strict=True)
    )
    return tw.explain(tw.attention, q, k, k, window_size=window, gpu=tw.H100)


@cache
def visible_tiles(queries, keys, window, tile):
    return {(i // tile[0], j // tile[1]) for i, j in band(queries, keys, window_size=window).nonzero().tolist()}


def assert_covers(items, lengths, first_heads, window, tile, by_keys):
    """Each block of each head comes once, and walks once over each block with which it has a visible pair."""
    expected = {
        (sequence, head, block): sorted(
            pair[not by_keys] for pair in visible_tiles(*sizes, window, tile) if pair[by_keys] == block
        )
        for sequence, sizes in enumerate(lengths)
        for head in first_heads
        for block in range(-(-sizes[by_keys] // tile[by_keys]))
    }
    assert len(items) == len(expected)
    assert {tuple(item): sorted(block for block, _, _ in steps) for *item, steps in items} == expected


def assert_adds_in_order(items):
    """Each query block has a counter of its own, whose places in the order go 0, 1, 2... with the items' numbers."""
    orders, owners = defaultdict(list), defaultdict(set)
    for sequence, head, _, steps in items:
        for block, order, counter in steps:
            orders[counter].append(order)
            owners[counter].add((sequence, head, block))
    assert all(seen == list(range(len(seen))) for seen in orders.values())
    assert all(len(blocks) == 1 for blocks in owners.values())
    assert len(set.union(set(), *owners.values())) == len(owners)


def simulate(items, workers, rng=None):
    """Returns the rounds until all is done, and those that workers spent waiting. In a round each takes one step."""
    waiting, running, counters = [steps[::-1] for *_, steps in items[::-1] if steps], [], Counter()
    rounds = stalls = 0
    while waiting or running:
        running += [waiting.pop() for _ in range(min(workers - len(running), len(waiting)))]
        ready = [steps for steps in running if counters[steps[-1][2]] == steps[-1][1]]
        assert ready, "every worker waits"
        rounds, stalls = rounds + 1, stalls + len(running) - len(ready)
        for steps in rng.sample(ready, rng.randint(1, len(ready))) if rng else ready:
            counters[steps.pop()[2]] += 1
        running = [steps for steps in running if steps]
    return rounds, stalls


@pytest.mark.parametrize("tile", [(1, 1), (2, 2), (2, 3), (3, 2), (2, 4)], ids=str)
def test_all_small_shapes_and_windows(tile):
    sides = (-1, 0, 1, 2, 3, 5)
    orders = [
        Schedule(tile, True, 1, 1, closing, descending) for closing, descending in ((0, False), (0, True), (1, True))
    ]
    for queries, keys, window in product(range(1, 9), range(1, 9), product(sides, sides)):
        layout, lengths = padded(1, queries, keys, window=window), [(queries, keys)]
        assert_covers(Schedule(tile, False, 1, 1, 0, True).items(layout), lengths, [0], window, tile, by_keys=False)
        for schedule in orders:
            items = schedule.items(layout)
            assert_covers(items, lengths, [0], window, tile, by_keys=True)
            assert_adds_in_order(items)
            for workers in range(1, len(items) + 1):
                simulate(items, workers)


@pytest.mark.parametrize("seed", range(4))
def test_heads_swizzles_and_sequences(seed):
    rng = random.Random(seed)
    for _ in range(250):
        tile, window = (rng.randint(1, 4), rng.randint(1, 4)), (rng.randint(-1, 6), rng.randint(-1, 6))
        sharing, key_heads, count = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 4)
        heads, closing = (key_heads * sharing * rng.randint(1, 2), key_heads), 0
        if rng.random() < 0.5:
            cu_q, cu_k = (cumulative([rng.randint(0, 9) for _ in range(count)]) for _ in "qk")
            layout = packed(cu_q, cu_k, heads, window, spare=rng.randint(1, 9))
            lengths = [(b - a, d - c) for (a, b), (c, d) in zip(pairwise(cu_q), pairwise(cu_k), strict=True)]
        else:
            queries, keys, closing = rng.randint(1, 9), rng.randint(1, 12), rng.randint(0, count * heads[0] // sharing)
            starts, ends = zip(*(sorted(rng.randint(0, keys) for _ in range(2)) for _ in range(count)), strict=True)
            layout = padded(count, queries, keys, heads, window, starts=starts, ends=ends)
            lengths = [(queries, end - start) for start, end in zip(starts, ends, strict=True)]

        for by_keys in (False, True):
            schedule = Schedule(tile, by_keys, sharing, rng.randint(1, 5), closing, rng.random() < 0.5)
            schedule.walks_down, schedule.group_items = rng.random() < 0.5, rng.choice([0, 1, 7])
            items = schedule.items(layout)
            assert_covers(items, lengths, range(0, heads[0], sharing), window, tile, by_keys)
        assert_adds_in_order(items)
        for workers in (1, 2, rng.randint(3, 40)):
            simulate(items, workers, rng)
        # A group's items add to dK and dV in head order.
        for _, chain in _by_key_block(items, heads[0] // key_heads).items():
            assert chain == sorted(chain)


@pytest.mark.parametrize("seed", range(4))
def test_ranges_for_each_query(seed):
    rng = random.Random(seed)
    for _ in range(400):
        tile, window = (rng.randint(1, 4), rng.randint(1, 4)), tuple(rng.choice([-1, -1, 0, 2, 6]) for _ in "lr")
        queries, keys = rng.randint(1, 12), rng.randint(1, 16)
        (starts,), (ends,) = random_ranges(rng, 1, queries, keys).values()
        layout = padded(1, queries, keys, window=window, starts=starts, ends=ends, per_query=True)
        seen = within_ranges(torch.tensor(starts), torch.tensor(ends), keys) & band(queries, keys, window_size=window)
        needed = {(i // tile[0], (j - starts[0]) // tile[1]) for i, j in seen.nonzero().tolist()}

        walked = []
        for by_keys in (False, True):
            items = Schedule(tile, by_keys, 1, 1, rng.randint(0, 1), rng.random() < 0.5).items(layout)
            pairs = [(other, block) if by_keys else (block, other) for *_, block, steps in items for other, *_ in steps]
            assert len(pairs) == len(set(pairs)) and needed <= set(pairs)
            walked.append(set(pairs))
        # Beyond those, only where a query without keys or a key without queries lies.
        if seen.any(1).all() and seen[:, starts[0] : ends[-1]].any(0).all():
            assert walked == [needed, needed]
        assert_adds_in_order(items)
        for workers in (1, 2, 7):
            simulate(items, workers, rng)


def _by_key_block(items, group):
    chains = defaultdict(list)
    for sequence, head, block, _ in items:
        chains[sequence, head // group, block].append(head)
    return chains


def test_the_simulation_finds_a_wait_for_a_later_item():
    items = Schedule((1, 1), True, 1, 1, 0, False).items(padded(1, 2, 2))
    with pytest.raises(AssertionError, match="every worker waits"):
        simulate(items[::-1], 1)


def test_the_diagonal_has_the_first_place_in_the_order():
    items = Schedule((1, 1), True, 1, 1, 0, True).items(padded(1, 3, 4, window=(2, 0)))
    orders = {(query, key): order for _, _, key, steps in items for query, order, _ in steps}
    assert [[orders.get((query, key)) for key in range(4)] for query in range(3)] == [
        [1, 0, None, None],
        [2, 1, 0, None],
        [None, 2, 1, 0],
    ]


def test_the_head_changes_fastest_within_a_swizzle_group():
    items = Schedule((1, 1), True, 1, 2, 0, True).items(padded(1, 2, 2, (3, 3)))
    assert [(head, block) for _, head, block, _ in items] == [(0, 1), (1, 1), (0, 0), (1, 0), (2, 1), (2, 0)]


@pytest.mark.parametrize(
    ("length", "dim", "heads"), [(8192, 128, 2), (8192, 64, 4), (2048, 128, 8), (16384, 128, 1), (2**16, 128, 1)]
)
def test_swizzle_groups_fit_l2(length, dim, heads):
    assert explained(2, length, length, (16, 16), (-1, 0), dim)["backward"].section_heads == heads


def test_long_items_without_a_mask_get_more_of_l2():
    assert [explained(2, length, length, (16, 16))["backward"].section_heads for length in (4096, 8192)] == [4, 4]


def test_four_million_tokens():
    length = 2**22
    layout = padded(1, length, length, (2, 2), window=(0, 0))
    choices = explained(1, length, length, (2, 2), (0, 0)).values()
    for schedule, choice, by_keys in zip(schedules(layout), choices, (False, True), strict=True):
        assert choice.section_heads == 1
        items = [(head, block) for _, head, block, _ in schedule.items(layout)]
        assert sorted(items) == list(product(range(2), range(length // choice.tile[by_keys])))


@pytest.mark.parametrize("window", [(-1, 0), (1023, 0)], ids=["causal", "window"])
def test_the_planned_order_hardly_waits(window):
    layout = padded(1, 8192, 8192, (16, 16), window)
    planned, ascending = (schedules(layout, order)[1].items(layout) for order in (-1, 0))
    ideal = sum(len(steps) for *_, steps in planned) / 132
    assert simulate(planned, 132)[0] < 1.07 * ideal < 1.2 * ideal < simulate(ascending, 132)[0]


@pytest.mark.parametrize(
    ("batch", "heads", "sharing"), [(2, (32, 8), 4), (1, (32, 8), 2), (1, (32, 1), 2), (1, (6, 2), 1)]
)
def test_groups_split_to_fill_the_gpu(batch, heads, sharing):
    assert schedules(padded(batch, 8192, 8192, heads))[1].heads_per_item == sharing


@pytest.mark.parametrize(("length", "left", "sharing"), [(2048, -1, 4), (4096, -1, 2), (8192, -1, 1), (8192, 1023, 4)])
def test_groups_split_to_keep_causal_items_short(length, left, sharing):
    assert schedules(padded(16, length, length, (32, 8), (left, 0)))[1].heads_per_item == sharing


@pytest.mark.parametrize(
    ("length", "heads", "window", "chained"),
    [
        (2048, (32, 8), (-1, 0), True),
        (2048, (32, 32), (-1, 0), False),
        (8192, (32, 8), (-1, 0), False),
        (2048, (32, 8), (511, 0), False),
        (2048, (32, 8), (-1, -1), False),
    ],
)
def test_causal_items_that_share_heads_form_chains(length, heads, window, chained):
    assert schedules(padded(8, length, length, heads, window))[1].walks_down == chained


def test_a_window_over_shared_heads_descends_throughout():
    layout = padded(2, 8192, 8192, (32, 8), (1023, 0))
    assert schedules(layout)[1].items(layout) == schedules(layout, descending=1)[1].items(layout)


@pytest.mark.parametrize(
    ("queries", "keys", "window", "height"),
    [(197, 197, (-1, -1), 128), (384, 384, (-1, -1), 192), (1024, 1024, (-1, 0), 128), (4096, 4096, (-1, 0), 192)],
)
def test_a_third_warpgroup_is_for_rows_that_it_pads_little(queries, keys, window, height):
    assert explained(8, queries, keys, (12, 12), window, dim=64)["forward"].tile == (height, 128)


@pytest.mark.parametrize(("shared_kb", "tiles"), [(100, [(128, 32), (32, 64)]), (164, [(128, 64), (64, 64)])])
def test_portable_tiles_follow_the_shared_memory(shared_kb, tiles):
    q = torch.empty(2, 8192, 8, 256, dtype=torch.bfloat16, device="meta")
    with overridden(shared_bytes=shared_kb << 10):
        choices = tw.explain(tw.attention, q, q, q, gpu=tw.Gpu(80, 108, 164 * 1024))
    assert [choice.tile for choice in choices.values()] == tiles


@pytest.mark.parametrize("dim", [136, 256])
def test_wide_heads_need_no_accumulator_for_dq(dim):
    assert explained(2, 8192, 8192, (8, 8), dim=dim)["backward"].workspace_bytes < 9 * 2 * 8192 * 8


def test_explain():
    q = torch.empty(2, 8192, 16, 128, dtype=torch.bfloat16, device="meta")
    backward = tw.explain(tw.attention, q, q, q, causal=True, gpu=tw.H100)["backward"]
    assert (backward.name, backward.tile, backward.blocks, backward.section_heads) == (
        "backward_sm90",
        (64, 128),
        132,
        2,
    )
    assert 4 * q.numel() < backward.workspace_bytes < 4.1 * q.numel()

    cu_seqlens = torch.tensor([0, 2048, 8192], dtype=torch.int32)
    assert (
        tw.explain(tw.attention_varlen, *3 * [q[0]], cu_seqlens, cu_seqlens, 2048, 2048, gpu=tw.H100)[
            "backward"
        ].section_heads
        == 8
    )
    assert tw.explain(tw.attention, *3 * [torch.zeros(1, 1, 1, 8)])["forward"].name == "cpu"
    on_a100 = tw.explain(tw.attention, q, q, q, gpu=tw.Gpu(80, 108, 164 * 1024))
    assert [choice.name for choice in on_a100.values()] == ["forward_portable", "backward_portable"]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kernel", "packed_heads", "split"),
    [
        (1, 1, 32768, (32, 8), "decoding", 4, True),
        (1, 1, 300, (32, 8), "decoding", 4, False),
        (512, 1, 4096, (32, 8), "decoding", 4, False),
        (1, 4, 8192, (142, 2), "decoding", 1, True),
        (1, 1, 8192, (128, 1), "decoding", 64, True),
        (1, 100, 32768, (32, 8), "decoding", 4, True),
        (4, 64, 8192, (32, 8), "sm90", 1, False),
        (16, 100, 32768, (32, 8), "sm90", 1, False),
        (1, 100, 100, (32, 8), "sm90", 1, False),
    ],
)
def test_when_decoding_packs_and_splits(batch, queries, keys, heads, kernel, packed_heads, split):
    choice = explained(batch, queries, keys, heads)["forward"]
    assert (choice.name, choice.splits > 1) == (f"forward_{kernel}", split)
    assert schedules(padded(batch, queries, keys, heads))[0].heads_per_item == packed_heads
    assert choice.workspace_bytes == split * choice.splits * batch * queries * heads[0] * 129 * 4


def test_decoding_splits_only_the_window():
    assert explained(1, 1, 2**20, (32, 8), (1023, 0))["forward"].splits == 4
