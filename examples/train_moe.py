"""Trains a small mixture of experts with expert parallelism and FSDP2, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_moe.py checkpoints --steps 20
torchrun --standalone --nproc-per-node 4 examples/train_moe.py checkpoints --steps 40
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from options import add_device_option, positive
from tilewright.nn import Experts, expert_parallel_parameters

EXPERTS, WIDTH, CONTEXT = 8, 128, 8
BATCH = 512  # of all ranks together, so that the run does not depend on their number


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts(EXPERTS, WIDTH, WIDTH, process_group=dist.group.WORLD)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(x)
        weights, index = self.router(hidden).float().softmax(-1).topk(2)
        return x + self.experts(hidden, index, weights)


def sharded_model(device: str, dtype: torch.dtype) -> nn.Module:
    """Predicts a byte from the few before it."""
    torch.manual_seed(0)
    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(256, WIDTH // CONTEXT), nn.Flatten(), *blocks, nn.Linear(WIDTH, 256)).to(device)
    mesh, policy = init_device_mesh(device, (dist.get_world_size(),)), MixedPrecisionPolicy(dtype, torch.float32)
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=expert_parallel_parameters(model))
    return model


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the steps done so far. A checkpoint's metadata is written last, so an interrupted one is passed over."""
    steps = max((int(path.parent.name[5:]) for path in folder.glob("step-*/.metadata")), default=0)
    if steps:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{steps}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return steps


def train(args: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = sharded_model(args.device, getattr(torch, args.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    windows = torch.tensor(list("".join(topics.values()).encode()), device=args.device).unfold(0, CONTEXT + 1, 1)
    done = resume(args.folder, model, optimizer)
    for step in range(done, args.steps):
        starts = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
        batch = windows[starts.chunk(ranks)[rank]]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).float(), batch[:, -1])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step + 1}: loss {total / ranks:.4f}", flush=True)
    if done < args.steps:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=args.folder / f"step-{args.steps}")
    if rank == 0:
        print(f"{args.folder} holds step {max(done, args.steps)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for checkpoints; training goes on from the latest")
    parser.add_argument("--steps", type=positive, default=20, help="in all; default: %(default)s")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="default: %(default)s")
    add_device_option(parser)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    if EXPERTS % (ranks := int(os.environ["WORLD_SIZE"])):
        parser.error(f"the number of ranks must divide the {EXPERTS} experts, got {ranks}")
    if args.folder.is_file():
        parser.error(f"folder must be a folder, got the file {args.folder}")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    train(args)
    dist.destroy_process_group()
    # DTensor's caches keep gloo's threads alive, and one that frees a tensor while Python shuts down aborts the rank.
    os._exit(0)


if __name__ == "__main__":
    main()
