"""An entry of the table that every promise runs over."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


def new_values(first, *_):
    first.normal_()


@dataclass(frozen=True)
class Family:
    """A size is what `arguments(device, *size)` takes, to make those of the module."""

    module: type[torch.nn.Module]  # calls each operator, scripts, and returns a list
    arguments: Callable
    small: list[tuple]  # sizes that one compilation must serve
    busy: list[tuple]  # for a GPU: each reaches other kernels
    modest: tuple  # enough work for the CPU's threads
    opcheck: Callable  # yields (operator, arguments) for a device
    differentiable: tuple[int, ...] = ()  # places among the arguments
    any_threads: bool = True  # whether the CPU's results are the same on any number of threads
    change: Callable = new_values  # of the arguments, in place

    def run(self, args, module=None):
        """The results, and then the gradients."""
        args = [arg.detach().requires_grad_(place in self.differentiable) for place, arg in enumerate(args)]
        results = (self.module() if module is None else module)(*args)
        roots, leaves = ([tensor for tensor in tensors if tensor.requires_grad] for tensors in (results, args))
        grads = [root.detach().nan_to_num(neginf=0) for root in roots]
        return [result.detach() for result in results] + list(
            torch.autograd.grad(roots, leaves, grads) if leaves else ()
        )
