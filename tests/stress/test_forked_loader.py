"""The CPU operators in a data loader's workers, forked from a process that has used its threads and its GPU."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers.promises import as_bytes, assert_same_bits
from tests.properties import catalogue
from tests.properties.paths import available_paths
from tests.stress.workloads import repeatable, results_of

NAMES = [f"{operator}:{seed}" for operator in catalogue.BUILDERS for seed in range(2)]


def forward_bytes(name, device="cpu"):
    """torch itself refuses a backward pass after a fork, if the parent has run one on a GPU."""
    return [
        as_bytes(result).cpu().numpy()
        for result in results_of(repeatable(name, gradient_chance=0), torch.device(device))
    ]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:This DataLoader will create")
def test_every_operator(threads):
    threads(2)
    for name in NAMES:
        for device in {"cpu", "cuda"}.intersection(available_paths()):
            forward_bytes(name, device)
    loader = DataLoader(
        NAMES, None, num_workers=2, collate_fn=forward_bytes, multiprocessing_context="fork", timeout=120
    )
    loaded = list(loader)
    threads(1)  # as in a worker
    for name, results in zip(NAMES, loaded, strict=True):
        assert_same_bits(map(torch.from_numpy, results), map(torch.from_numpy, forward_bytes(name)))
