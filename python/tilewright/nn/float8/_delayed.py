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

from ...ops.float8_linear import AMAX, SCALES, float8_update
from ...ops.library import is_capturing
from ...ops.torch_private import after_backward_pass, current_backward_pass, process_group_named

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
        return process_group_named(self.process_group_name)


class Membership(NamedTuple):
    group: ScaleGroup
    place: int


# A call's casts of the input, the weight and the output's gradient each leave scales, which hold the amax.
_Scales = list[Tensor]


class _Step:
    """The casts of one backward pass. Autograd holds it until that ends, well or badly."""

    _running: ClassVar["WeakValueDictionary[int, _Step]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.calls: dict[ScaleGroup, dict[int, list[_Scales]]] = defaultdict(lambda: defaultdict(list))

    @classmethod
    def current(cls) -> "_Step | None":
        task = current_backward_pass()
        if task == _OUTSIDE_BACKWARD:
            return None
        if (step := cls._running.get(task)) is None:
            step = cls._running.setdefault(task, new := cls())
            if step is new:
                after_backward_pass(step.finish)
        return step

    def finish(self) -> None:
        batches: dict[tuple[Any, torch.device, int], list[tuple[Layer, list[_Scales]]]] = defaultdict(list)
        for group, calls in self.calls.items():
            process_group = group.process_group()
            for place, layer in sorted(group.layers.items()):
                if process_group is not None or place in calls:
                    batches[process_group, layer.scale.device, group.margin].append((layer, calls[place]))
        for (process_group, device, margin), batch in batches.items():
            unused = (
                [[torch.zeros(SCALES, dtype=torch.float32, device=device)] * 3] if process_group is not None else []
            )
            largest = [
                reduce(torch.maximum, of_role)
                for _, of_layer in batch
                for of_role in zip(*of_layer or unused, strict=True)
            ]
            amaxes = torch.stack(largest)[:, AMAX].contiguous().view(-1, 3)
            if process_group is not None:
                dist.all_reduce(amaxes, dist.ReduceOp.MAX, process_group)
            states = [State.of(layer) for layer, _ in batch]
            _update(states, amaxes, margin)
            if is_capturing(amaxes):
                for (layer, _), state in zip(batch, states, strict=True):
                    layer._written_by_graphs.update(state)


class State(NamedTuple):
    amax_history: Tensor
    scale: Tensor
    scale_inv: Tensor

    @classmethod
    def of(cls, layer: Layer) -> "State":
        return cls(layer.amax_history, layer.scale, layer.scale_inv)


def _update(states: list[State], amaxes: Tensor, margin: int) -> None:
    histories, scales, scale_invs = ([state[part] for state in states] for part in range(3))
    float8_update(amaxes, histories, scales, scale_invs, margin)


class EagerHistory:
    """One call of a layer. Its amaxes count only once its backward pass has run, so a forward pass leaves no trace."""

    def __init__(self, member: Membership) -> None:
        self._member = member
        # Reentrant checkpointing repeats this call in a backward pass, and starts another that must not update alone.
        self._step = _Step.current()

    def record(self, scales: _Scales) -> None:
        step = self._step or _Step.current()
        assert step is not None
        step.calls[self._member.group][self._member.place].append(scales)


class CompiledHistory(NamedTuple):
    """Compiled code cannot ask autograd for an update at the end of a pass, so each call makes its own."""

    state: State
    margin: int

    def record(self, scales: _Scales) -> None:
        _update([self.state], torch.stack([each[AMAX] for each in scales])[None], self.margin)


History = EagerHistory | CompiledHistory
