"""Small tensors whose rows lie more than 2^31 elements apart. The memory between them is never touched."""

import mmap
from dataclasses import replace

import torch

from tests.properties.check import Reference
from tests.properties.paths import Run
from tests.properties.stored import INTEGERS, map_stored
from tests.stress.workloads import every_family, names_of, repeatable

MOST_BYTES_PER_ELEMENT = 4


def untouched_bytes(count, device):
    if device.type == "cuda":
        return torch.empty(count, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, count, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def stretched(stored, dim, device):
    """The last index of `dim` lies beyond both 2^31 elements and 2^32 bytes."""
    itemsize, strides = stored.dtype.itemsize, list(stored.strides)
    strides[dim] += (max(2**31, 2**32 // itemsize) // (stored.shape[dim] - 1) + 256) // 128 * 128
    last = sum((size - 1) * stride for size, stride in zip(stored.shape, strides, strict=True))
    far = untouched_bytes((last + 1) * itemsize, device).view(INTEGERS[itemsize]).as_strided(stored.shape, strides)
    return far.copy_(stored.bits(stored.memory)).view(stored.dtype)


@every_family
def test_each_argument(device, family):
    checked = 0
    for name in names_of(family, 12):
        case, arguments = repeatable(name, dense=True), []
        map_stored(arguments.append, case.args)
        reference = Reference(case)
        for chosen in arguments:
            dims = [dim for dim, size in enumerate(chosen.shape) if size > 1]
            if not dims or 0 in chosen.shape or chosen.stays_on_cpu or chosen.dtype.itemsize > MOST_BYTES_PER_ELEMENT:
                continue
            if chosen.written and len(chosen.shape) > 2:  # it must stay viewable as a matrix
                continue
            far = stretched(chosen, max(dims, key=chosen.strides.__getitem__), device)
            args = map_stored(lambda stored, far=far, chosen=chosen: far if stored is chosen else stored, case.args)
            results = [result.cpu() for result in Run.of(replace(case, args=args), device.type).results]
            assert list(reference.faults(results)) == [], f"{name}, {chosen}"
            checked += 1
            del far, args, results
    assert checked >= 8
