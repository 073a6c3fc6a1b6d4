"""The properties that every case must have."""

import itertools
import traceback
from functools import cached_property

import torch

from tests.helpers.promises import as_bytes, poisoned_allocations
from tests.properties.draw import ALL_FLOATS
from tests.properties.expectations import Near, Satisfies
from tests.properties.paths import Run, taking
from tests.properties.stored import map_stored

NEIGHBOURS = 12


def same_bits(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(as_bytes(a), as_bytes(b))


def assert_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"got {actual.dtype}{list(actual.shape)}"
    if not same_bits(actual, expected):
        places = (as_bytes(actual) != as_bytes(expected)).any(-1).nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(f"{len(places)} elements differ; at {first}, {actual[first]} for {expected[first]}")


class Reference:
    def __init__(self, case):
        self.case = case
        self.expectations = self.evaluate(lambda tensor: tensor)

    def evaluate(self, change):
        return self.case.reference(*map_stored(lambda stored: change(stored.view(stored.memory)), self.case.args))

    @cached_property
    def neighbours(self):
        """In thousands of cases, some baselines are far better than usual by luck. Inputs nearby show what is usual."""
        generator = torch.Generator().manual_seed(0)

        def nudge(tensor):
            if tensor.dtype not in ALL_FLOATS:
                return tensor
            return (tensor * (1 + (torch.rand(tensor.shape, generator=generator) - 0.5) / 16)).to(tensor.dtype)

        return [self.evaluate(nudge) for _ in range(NEIGHBOURS)]

    def assert_met(self, index, results):
        expected = self.expectations[index]
        if isinstance(expected, Satisfies):
            expected.check(*results)
        elif isinstance(expected, Near):
            error, bound = expected.error(*results), expected.bound
            if error > bound > 0:
                bound = max(bound, *(neighbour[index].bound for neighbour in self.neighbours))
            assert error <= bound, f"error {error:.3g} is over the bound {bound:.3g}"
        else:
            assert_bits(*results, expected)

    def faults(self, results):
        counts = [expected.count if isinstance(expected, Satisfies) else 1 for expected in self.expectations]
        if sum(counts) != len(results):
            yield f"{len(results)} results for {sum(counts)}"
            return
        for index, (begin, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
            try:
                self.assert_met(index, results[begin:end])
            except AssertionError as error:
                yield f"result {begin}: {describe(error)}"


def describe(error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    return str(error).strip().partition("\n")[0] or where.line


def stray_writes(run):
    for stored, after in run.memory.items():
        if stored.written:
            after = after.clone()
            stored.bits(after).copy_(stored.bits(stored.memory))
        if not torch.equal(after, stored.memory):
            yield f"wrote {'beside' if stored.written else 'to'} {stored}"


def layout_of(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def run_twice(case, path):
    """First on memory full of NaN, then on whatever the allocator holds."""
    device = path.partition("-")[0]
    with taking(path):
        with poisoned_allocations():
            first = Run.of(case, device)
        second = Run.of(case, device)
    return first.fetch(), Run(second.results, {}).fetch().results, [layout_of(result) for result in first.results]


def find_faults(case, paths):
    """Runs the case on each path. Returns a line for each property that does not hold."""
    faults, runs = [], {}
    for path in sorted(paths, reverse=True):  # the GPU works while the CPU has its turn
        try:
            runs[path] = run_twice(case, path)
        except Exception as error:
            faults.append(f"{path}: raised {type(error).__name__}: {describe(error)}")
    reference = Reference(case)
    if set(runs) - {"cpu"}:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return [*faults, f"a GPU path raised {describe(error)}"]

    accepted = []
    for path, (run, again, layouts) in sorted(runs.items()):
        found = list(stray_writes(run))
        for index, pair in enumerate(zip(run.results, again, strict=True)):
            if (path == "cpu" or index not in case.unordered_on_gpu) and not same_bits(*pair):
                found.append(f"result {index}: the bits differ between two runs")
        if "cpu" in runs and layouts != runs["cpu"][2]:
            found.append(f"the results have strides {layouts}, but on the CPU {runs['cpu'][2]}")
        if not (len(accepted) == len(run.results) > 0 and all(map(same_bits, run.results, accepted))):
            found += reference.faults(run.results)
        if not found:
            accepted = run.results
        faults += [f"{path}: {fault}" for fault in found]
    return faults
