"""Delayed scaling: casts try the scales that earlier steps left, and the end of a backward pass updates them all.

A cast redoes its work if the scale proves wrong, so the history only saves time, whatever it holds.
"""

from collections import defaultdict
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.fp8_casts import quantize_per_tensor
from ...ops.fp8_scales import fp8_update_scales
from ...ops.library import is_capturing
from ._recipes import GRADIENT, INPUT, PER_TENSOR_DTYPES, Current

_OUTSIDE_BACKWARD = -1


class Layer(Protocol):
    """The state that a layer keeps for this recipe."""

    amax_history: Tensor
    scale: Tensor
    scale_inv: Tensor
    _membership: "Membership"
    _written_by_graphs: set[Tensor]


class ScaleGroup:
    """With a process group, its layers' amaxes are all exchanged if any ran, so ranks agree whichever each used."""

    def __init__(self, margin: int, process_group: "dist.ProcessGroup | None") -> None:
        self.margin = margin
        self.process_group_name = None if process_group is None else process_group.group_name  # which can be pickled
        # Weak, and left out of a copy, so that a layer neither holds nor copies the others. Each joins for itself.
        self.layers: WeakValueDictionary[int, Layer] = WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=WeakValueDictionary())

    def process_group(self) -> "dist.ProcessGroup | None":
        if self.process_group_name is None or not dist.is_initialized():
            return None
        return dist.distributed_c10d._resolve_process_group(self.process_group_name)


class Membership(NamedTuple):
    group: ScaleGroup
    place: int


# Of the calls of one layer, by role.
_Amaxes = tuple[list[Tensor], list[Tensor], list[Tensor]]


class _Step:
    """The amaxes of one backward pass. Autograd holds it until that ends, well or badly."""

    _running: ClassVar["WeakValueDictionary[int, _Step]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.amaxes: dict[ScaleGroup, dict[int, _Amaxes]] = defaultdict(lambda: defaultdict(lambda: ([], [], [])))

    @classmethod
    def current(cls) -> "_Step | None":
        task = torch._C._current_graph_task_id()
        if task == _OUTSIDE_BACKWARD:
            return None
        step = cls._running.setdefault(task, new := cls())
        if step is new:
            torch.autograd.Variable._execution_engine.queue_callback(step.finish)
        return step

    def finish(self) -> None:
        batches: dict[tuple[Any, torch.device, int], list[tuple[Layer, _Amaxes]]] = defaultdict(list)
        for group, amaxes in self.amaxes.items():
            process_group = group.process_group()
            for place, layer in sorted(group.layers.items()):
                if process_group is not None or place in amaxes:
                    batches[process_group, layer.scale.device, group.margin].append((layer, amaxes[place]))
        for (process_group, device, margin), batch in batches.items():
            unused = [torch.zeros((), dtype=torch.float32, device=device)]
            largest = [reduce(torch.maximum, of_role or unused) for _, of_layer in batch for of_role in of_layer]
            merged = torch.stack(largest).view(-1, 3)
            if process_group is not None:
                dist.all_reduce(merged, dist.ReduceOp.MAX, process_group)
            _update([layer for layer, _ in batch], merged, margin)


def _update(layers: list[Layer], amaxes: Tensor, margin: int) -> None:
    for roles in (slice(INPUT, GRADIENT), slice(GRADIENT, None)):  # those of one dtype
        fp8_update_scales(
            list(amaxes[:, roles].unbind()),
            [layer.amax_history[roles] for layer in layers],
            [layer.scale[roles] for layer in layers],
            [layer.scale_inv[roles] for layer in layers],
            PER_TENSOR_DTYPES[roles.start],
            margin,
        )
    if is_capturing(amaxes):
        for layer in layers:
            layer._written_by_graphs.update([layer.amax_history, layer.scale, layer.scale_inv])


class Guessing(Current):
    """Tries a layer's scales."""

    def __init__(self, layer: Layer) -> None:
        self._member, self._scale = layer._membership, layer.scale

    def quantize(self, x: Tensor, role: int, transposed: bool, with_sums: bool) -> tuple[Tensor, ...]:
        guess, margin = self._scale[role], self._member.group.margin
        return quantize_per_tensor(x, PER_TENSOR_DTYPES[role], guess, margin, transposed, with_sums)


class Delayed(Guessing):
    """One call of a layer. Its amaxes count only once its backward pass has run, so a forward pass leaves no trace."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._amaxes: dict[int, Tensor] = {}
        # Reentrant checkpointing repeats this call in a backward pass, and starts another that must not update alone.
        self._step = _Step.current()

    def quantize(self, x: Tensor, role: int, transposed: bool, with_sums: bool) -> tuple[Tensor, ...]:
        results = super().quantize(x, role, transposed, with_sums)
        self._amaxes[role] = results[-1]
        return results

    def end_backward(self) -> None:
        step = self._step or _Step.current()
        assert step is not None
        for role, amax in self._amaxes.items():
            step.amaxes[self._member.group][self._member.place][role].append(amax)
