"""Tells which operators a piece of code calls."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Collects the names of ours that run, and counts their calls."""

    def __init__(self):
        super().__init__()
        self.names, self.count = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilewright":
            self.names.add(op._opname)
            self.count += 1
        return op(*args, **kwargs or {})
