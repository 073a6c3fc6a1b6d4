import random

import pytest
import torch

from tilewright import batch_invariant


@pytest.fixture(autouse=True)
def switched_on():
    with batch_invariant():
        yield


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)
