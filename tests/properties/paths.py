"""The ways in which a case can run, and one run of it."""

import contextlib
import os
from dataclasses import dataclass

import torch

from tests.properties.case import as_list
from tests.properties.stored import map_stored
from tilewright._info import host_module

# NVRTC takes a while for each new instance, so it has a path of its own, which few cases take.
SWITCHES = {
    "cpu": {},
    "cuda": {"TILEWRIGHT_KERNELS": "auto", "TILEWRIGHT_NVRTC": "never"},
    "cuda-portable": {"TILEWRIGHT_KERNELS": "portable", "TILEWRIGHT_NVRTC": "never"},
    "cuda-nvrtc": {"TILEWRIGHT_KERNELS": "auto", "TILEWRIGHT_NVRTC": "always"},
}


def available_paths():
    if not torch.cuda.is_available() or host_module().backend == "cpu":
        return ["cpu"]
    if torch.version.hip:
        return ["cpu", "cuda"]
    return [path for path in SWITCHES if path != "cuda-portable" or torch.cuda.get_device_capability() == (9, 0)]


@contextlib.contextmanager
def taking(path):
    before = {name: os.environ.get(name) for name in SWITCHES[path]}
    os.environ.update(SWITCHES[path])
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@dataclass
class Run:
    """A case's results, and the memory of its arguments afterwards."""

    results: list
    memory: dict

    @classmethod
    def of(cls, case, device, pinned=True):
        """Never waits for a GPU if `pinned`: processes that share one take turns, so each wait is long."""
        memory = {}

        def place(stored):
            if stored.stays_on_cpu or device == "cpu":
                memory[stored] = stored.memory.clone()
            else:
                stored.memory = stored.memory.pin_memory() if pinned else stored.memory
                memory[stored] = stored.memory.to(device, non_blocking=pinned)
            return stored.view(memory[stored])

        return cls(as_list(case.call(*map_stored(place, case.args))), memory)

    def fetch(self):
        """The same on the CPU, once the GPU has been waited for."""
        memory = {stored: after.to("cpu", non_blocking=True) for stored, after in self.memory.items()}
        return Run([result.contiguous().to("cpu", non_blocking=True) for result in self.results], memory)
