"""Checks, with torch's profiler, that the tour launches every kernel."""

from collections import Counter

import torch

from tests.sanitizer.kernels import kernels_in_sources, template_of
from tests.sanitizer.launch import visit
from tests.sanitizer.tour import TOUR


def launched_instances():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for stop in TOUR:
            try:
                visit(stop)
            except RuntimeError as error:
                print(f"{stop} raised {error}")
    names = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    return {name for name in names if template_of(name)}


def print_coverage():
    """Returns the kernels that were not launched."""
    instances, kernels = Counter(map(template_of, launched_instances())), kernels_in_sources()
    for kernel in sorted(kernels | set(instances)):
        print(f"{kernel:56}", f"{instances[kernel]} instances" if instances[kernel] else "NOT LAUNCHED")
    missed = kernels - set(instances)
    print(f"{len(kernels) - len(missed)} of {len(kernels)} kernels were launched, in {instances.total()} instances")
    return missed
