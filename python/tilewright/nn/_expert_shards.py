"""The parameters of experts that are spread over ranks, and how they live beside DDP's and FSDP2's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import init
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..ops.torch_private import (
    FUSED_OPTIMIZERS,
    DisableTorchFunctionSubclass,
    is_called_by_fully_shard,
    tree_map_only,
    unscale_gradients_,
)

# Optimizers and GradScaler hand each of these a whole model's tensors.
_ELEMENTWISE_ON_LISTS = (*FUSED_OPTIMIZERS, unscale_gradients_)
_NORMS = (torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm)
# The rest of torch.nn.init calls the first two.
_DRAWS = (Tensor.normal_, Tensor.uniform_, init.normal_, init.uniform_, init.kaiming_uniform_)
_GET_DATA, _GET_GRAD, _GET_SHAPE = (getattr(Tensor, name).__get__ for name in ("data", "grad", "shape"))


class ExpertShard(DTensor):
    """A parameter, or its gradient. What is computed from one, a state dict included, is a plain DTensor.

    torch refuses to mix a DTensor with plain tensors or with those of another mesh, as clipping and optimizers must.
    For a subclass they take one tensor at a time, which leaves only the calls below to mend.
    """

    __slots__ = ()

    def check_spans(self, data_parallel_ranks: Sequence[int]) -> None:
        """Copies of the experts that do not know of each other would drift apart."""
        if (ours := sorted(self.device_mesh.mesh.flatten().tolist())) != sorted(data_parallel_ranks):
            raise ValueError(
                f"Experts' process_group must span the data-parallel ranks, {sorted(data_parallel_ranks)}, got {ours}. "
                "For several copies of the experts, pass init_device_mesh(device_type, (copies, ranks_of_a_copy))"
            )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # fully_shard has no hook. It reads the shape of each parameter that it is about to take over.
        if func == _GET_SHAPE and is_called_by_fully_shard():
            raise ValueError(
                "fully_shard must leave expert-parallel Experts alone, since each rank holds other experts: "
                "call fully_shard(module, ignored_params=tilewright.nn.expert_parallel_parameters(model))"
            )
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func in _ELEMENTWISE_ON_LISTS:
                return _run_on_local_tensors(func, args, kwargs)
            if func in _DRAWS and (shard := args[0] if args else kwargs["tensor"]).is_cpu:
                return _draw_on_cpu(shard, func, args, kwargs)
            if func is Tensor.mul_ and isinstance(args[1], DTensor) and args[1].dim() == 0:
                args = (args[0], args[1].full_tensor())
            result = func(*args, **kwargs)
            if func in _NORMS and result.dim() == 0:  # a DTensor's `item` would give this rank's part of it
                return result.full_tensor()
            is_detached_gradient = func is Tensor.detach and not isinstance(args[0], torch.nn.Parameter)
            if result is not None and (func in (_GET_DATA, _GET_GRAD) or is_detached_gradient):
                result.__class__ = cls
            return result


@torch.no_grad()
def _draw_on_cpu(shard: DTensor, func: Any, args: Any, kwargs: dict[str, Any]) -> DTensor:
    """DTensor gives each rank other random numbers on GPUs alone."""
    full = torch.empty(shard.shape, dtype=shard.dtype, device="cpu")
    args, kwargs = tree_map_only(ExpertShard, lambda _: full, (args, kwargs))
    shard.to_local().copy_(distribute_tensor(func(*args, **kwargs), shard.device_mesh, shard.placements).to_local())
    return shard


def _run_on_local_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    func(*tree_map_only(DTensor, DTensor.to_local, args), **kwargs)
    if func is unscale_gradients_:  # all ranks must skip the step, or none
        gradients, found_infinity, _ = args
        for group in next(each for each in gradients if isinstance(each, ExpertShard)).device_mesh.get_all_groups():
            dist.all_reduce(found_infinity, dist.ReduceOp.MAX, group)


class ExpertRanks:
    """`group` shares out the experts. Where several such groups each hold all of them, `copies` joins their ranks."""

    def __init__(self, ranks: "dist.ProcessGroup | DeviceMesh") -> None:
        if isinstance(ranks, DeviceMesh) and ranks.ndim <= 2:
            self._groups, self._numbers = ranks.get_all_groups(), ranks.mesh
        elif isinstance(ranks, dist.ProcessGroup):
            self._groups, self._numbers = [ranks], torch.tensor(dist.get_process_group_ranks(ranks), device="cpu")
        else:
            raise TypeError(
                "process_group must be None, a ProcessGroup that includes this rank or a DeviceMesh of one or two "
                f"dimensions, got {ranks!r}"
            )
        *self._copies, self.group = self._groups
        self._placements = (*(Replicate() for _ in self._copies), Shard(0))

    def _distributed(self, local: Tensor) -> DTensor:
        """The mesh follows the tensor from device to device."""
        device_type = "cpu" if local.is_meta else local.device.type
        if self._copies:
            mesh = DeviceMesh.from_group(self._groups, device_type, self._numbers, mesh_dim_names=("copies", "experts"))
        else:
            mesh = DeviceMesh.from_group(self.group, device_type)
        return DTensor.from_local(local.detach(), mesh, self._placements)

    def parameter(self, local: Tensor, requires_grad: bool = True) -> Any:
        parameter: Any = torch.nn.Parameter(self._distributed(local), requires_grad)
        parameter.__class__ = ExpertShard
        return parameter

    @torch.no_grad()
    def fill(self, parameter: Any, draw: Callable[[Tensor], Any]) -> None:
        """Each rank draws every rank's share, so that one seed gives different experts, and equal layers after them."""
        local = parameter.to_local()
        if local.is_meta:
            return
        discarded = torch.empty_like(local)
        for rank in range(self.group.size()):
            draw(local if rank == self.group.rank() else discarded)
        for copies in self._copies:
            dist.broadcast(local, group=copies, group_src=0)

    @torch.no_grad()
    def convert(self, parameter: Any, fn: Callable[[Tensor], Tensor]) -> None:
        """`Module.to` and its like, in place."""
        local = parameter.to_local()
        if (converted := fn(local)) is not local:
            grad, parameter.grad = parameter.grad, None
            torch.utils.swap_tensors(parameter, self.parameter(converted, parameter.requires_grad))
            parameter.grad = None if grad is None else self._distributed(fn(grad.to_local()))

    def loadable(self, name: str, stored: Tensor, parameter: Tensor) -> Tensor:
        """This rank's part of the full tensor, of a DTensor, or of nothing but that part."""
        size, rank = self.group.size(), self.group.rank()
        if isinstance(stored, DTensor):
            mesh, place = stored.device_mesh, stored.device_mesh.get_coordinate()
            by_expert = stored.placements[-1] == Shard(0) and all(p.is_replicate() for p in stored.placements[:-1])
            if not by_expert:
                stored = stored.full_tensor()
            elif place is not None and (place[-1], mesh.size(mesh.ndim - 1)) == (rank, size):
                stored = stored.to_local()
            else:
                raise RuntimeError(
                    f"{name} must hold the experts of rank {rank} of {size}, got those of {place} in a mesh of shape "
                    f"{list(mesh.shape)}. torch.save stores one rank's part: use torch.distributed.checkpoint"
                )
        if stored.shape == parameter.shape:
            stored = stored.chunk(size)[rank].clone()
        elif list(stored.shape) != (held := [parameter.shape[0] // size, *parameter.shape[1:]]):
            raise RuntimeError(
                f"{name} must have shape {list(parameter.shape)}, or {held} for this rank, got {list(stored.shape)}"
            )
        return self.parameter(stored, requires_grad=False)

    def held(self, parameters: tuple[Any, ...], dtype: torch.dtype) -> Any:
        """For one pass, in the tokens' dtype: FSDP2's mixed precision casts those, but no parameter that it ignores."""
        tensors = [None if parameter is None else parameter.to_local() for parameter in parameters]
        for local in tensors:
            if local is not None and torch.is_grad_enabled() and local.requires_grad:
                local.register_hook(self._of_mean_loss)
        return [None if local is None else local.to(dtype) for local in tensors]

    def _of_mean_loss(self, grad: Tensor) -> Tensor:
        """An expert gets every rank's tokens, so its gradient is of the sum of their losses."""
        grad = grad / self._numbers.numel()
        for copies in self._copies:
            dist.all_reduce(grad, group=copies)
        return grad


def _keep_from_ddp(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    """Runs as DDP takes its model, before it would give every rank the first one's experts."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, ExpertShard) and key not in parent.parameters_to_ignore:
            parameter.check_spans(dist.get_process_group_ranks(parent.process_group))
            parent.parameters_to_ignore.add(key)
    parent._module_parameters = [each for each in parent._module_parameters if not isinstance(each, ExpertShard)]
    if not parent._module_parameters:
        raise ValueError("module must have a parameter for DDP to average, got only expert-parallel experts")


def _distribute_plain_moments(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer's state dict may hold a rank's part as a plain tensor, as those of version 0.1.0 do."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ExpertShard):
            for name, value in state.items():
                if type(value) is Tensor and value.shape == parameter.to_local().shape:
                    state[name] = DTensor.from_local(value, parameter.device_mesh, parameter.placements)


torch.nn.modules.module.register_module_module_registration_hook(_keep_from_ddp)
register_optimizer_step_pre_hook(_distribute_plain_moments)
