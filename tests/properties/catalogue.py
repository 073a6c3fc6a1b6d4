"""Every operator's cases, by name: `segment_matmul:17` is the same case on every machine."""

import itertools

from tests.properties.check import find_faults
from tests.properties.draw import Draw
from tests.properties.families import attention, delta, fp8, gemm, hadamard, moe, mxfp8, ternary

FAMILIES = {
    family.__name__.rpartition(".")[2]: family.BUILDERS
    for family in (gemm, moe, fp8, mxfp8, hadamard, ternary, attention, delta)
}
BUILDERS = {name: builder for builders in FAMILIES.values() for name, builder in builders.items()}

# These have many kernels to choose from, and get so many times the others' cases.
WEIGHTS = {"segment_matmul": 4, "moe_experts": 2, "pq2_linear": 2, "fp8_cast_transpose": 2}
NVRTC_EVERY = 100


def case_names(operators, first_seed=0):
    """Without end."""
    seeds = {operator: itertools.count(first_seed) for operator in operators}
    turns = [operator for operator in operators for _ in range(WEIGHTS.get(operator, 1))]
    return (f"{operator}:{next(seeds[operator])}" for operator in itertools.cycle(turns))


def build(name, **fixed):
    """The case, and its choices."""
    draw = Draw(name, **fixed)
    return BUILDERS[name.partition(":")[0]](draw), draw.choices


def paths_for(name, available):
    operator, _, seed = name.partition(":")
    compiles = operator in FAMILIES["fp8"] and int(seed) % NVRTC_EVERY == 0
    return [path for path in available if compiles or path != "cuda-nvrtc"]


def report(name, available):
    """Returns the paths that the case ran on, and a text if it failed."""
    case, choices = build(name)
    paths = ["cpu"] if case.cpu_only else paths_for(name, available)
    faults = find_faults(case, paths)
    chosen = ", ".join(f"{choice}={value}" for choice, value in choices.items()).replace("torch.", "")
    return paths, failure_text(name, [*faults, f"chose {chosen}"]) if faults else None


def failure_text(name, lines):
    return "\n    ".join([f"FAILED python -m tests.properties --replay {name}", *lines])
