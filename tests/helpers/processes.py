"""Runs a function on each rank of a gloo group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 2


def _run_rank(rank, function, folder, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # With the timeout, a rank that misses a collective fails the tests instead of hanging them.
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timedelta(seconds=60), ranks, rank)
    torch.save(function(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the rank


def on_each_rank(function, folder, ranks=RANKS):
    """Returns what `function(rank)` did on each."""
    torch.multiprocessing.spawn(_run_rank, (function, folder, ranks), ranks)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def whole(tensors):
    """Plain copies, with the shards of DTensors joined."""
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).detach().clone() for each in tensors]
