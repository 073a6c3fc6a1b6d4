"""Delayed scaling: casts use the scales that earlier steps left, and the end of a backward pass updates them all."""

from collections import defaultdict
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ...ops.fp8_casts import fp8_cast_transpose
from ...ops.fp8_scales import fp8_amax, fp8_scale_from_amax, fp8_update_scales
from ._recipes import GRADIENT, INPUT, PER_TENSOR_DTYPES, WEIGHT, Casts, Current

if TYPE_CHECKING:
    from .linear import Float8Linear

_OUTSIDE_BACKWARD = -1


class ScaleGroup:
    """Layers whose amaxes are all exchanged if any of them ran, so that ranks agree whichever each one used."""

    def __init__(self, margin: int, process_group: "dist.ProcessGroup | None", reduce_amax: bool) -> None:
        self.margin = margin
        self.reduce_amax = reduce_amax
        self.process_group_name = None if process_group is None else process_group.group_name  # which can be pickled
        # Weak, and left out of a copy, so that a layer neither holds nor copies the others. Each joins for itself.
        self.layers: WeakValueDictionary[int, Float8Linear] = WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=WeakValueDictionary())

    def process_group(self) -> "dist.ProcessGroup | None":
        if not (self.reduce_amax and dist.is_available() and dist.is_initialized()):
            return None
        if self.process_group_name is None:
            return dist.group.WORLD
        return dist.distributed_c10d._resolve_process_group(self.process_group_name)


class Membership:
    """A layer's place in its group, and what the host knows of its history."""

    def __init__(self, group: ScaleGroup, place: int) -> None:
        self.group = group
        self.place = place
        self.has_history = [False] * 3  # by role
        self.history_changed = False


class _Step:
    """The amaxes of one backward pass. Autograd holds it until that ends, well or badly."""

    _running: ClassVar["WeakValueDictionary[int, _Step]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.amaxes: dict[ScaleGroup, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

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
        batches: dict[tuple[Any, torch.device, int], list[tuple[Float8Linear, list[Tensor]]]] = defaultdict(list)
        for group, amaxes in self.amaxes.items():
            process_group = group.process_group()
            for place, layer in sorted(group.layers.items()):
                if process_group is not None or place in amaxes:
                    batches[process_group, layer.scale.device, group.margin].append((layer, amaxes[place]))
        for (process_group, device, margin), batch in batches.items():
            unused = torch.zeros(3, dtype=torch.float32, device=device)
            merged = torch.stack([reduce(torch.maximum, of_calls or [unused]) for _, of_calls in batch])
            if process_group is not None:
                dist.all_reduce(merged, dist.ReduceOp.MAX, process_group)
            _update([layer for layer, _ in batch], merged, margin)


def _update(layers: "list[Float8Linear]", amaxes: Tensor, margin: int) -> None:
    for roles in (slice(INPUT, GRADIENT), slice(GRADIENT, None)):  # those of one dtype
        fp8_update_scales(
            list(amaxes[:, roles].unbind()),
            [layer.amax_history[roles] for layer in layers],
            [layer.scale[roles] for layer in layers],
            [layer.scale_inv[roles] for layer in layers],
            PER_TENSOR_DTYPES[roles.start],
            margin,
        )
    for layer in layers:
        layer._membership.history_changed = True


class Delayed(Current):
    """One call of a layer. Its amaxes count only once its backward pass has run, so a forward pass leaves no trace."""

    def __init__(self, layer: "Float8Linear") -> None:
        self._member = member = layer._membership
        capturing = layer.scale.is_cuda and torch.cuda.is_current_stream_capturing()
        if member.history_changed and not all(member.has_history) and not capturing and not layer.scale.is_meta:
            # The one wait for the device. A resumed run must decide as the saved one would have.
            member.has_history, member.history_changed = (layer.amax_history[:, 0] > 0).tolist(), False
        self._scale, self._scale_inv = layer.scale, layer.scale_inv
        self._amaxes = torch.zeros_like(layer.scale)
        # Reentrant checkpointing repeats this call in a backward pass, and starts another that must not update alone.
        self._step = _Step.current()

    def scale_and_amax(self, x: Tensor, role: int) -> tuple[Tensor, Tensor, Tensor, bool]:
        amax = self._amaxes[role]
        if role == GRADIENT:
            amax.zero_()  # a retained graph comes here again
        if self._member.has_history[role]:
            return self._scale[role], self._scale_inv[role], amax, True
        # A guess, such as 1, would flush most first gradients to zero.
        scale = fp8_scale_from_amax(fp8_amax(x, amax), PER_TENSOR_DTYPES[role], self._member.group.margin)
        return scale, scale.reciprocal(), amax, False

    def recast(self, weight: Tensor, earlier: Casts, noop: Tensor | None) -> Casts:
        assert earlier.data_t is not None
        scale, scale_inv, amax, _ = self.scale_and_amax(weight, WEIGHT)
        # Through `data`, or autograd would refuse the backward pass of an earlier micro-batch.
        fp8_cast_transpose(weight, scale, PER_TENSOR_DTYPES[WEIGHT], amax, noop, earlier.data.data, earlier.data_t.data)
        scale_inv = self.flagged(scale_inv, amax)
        earlier.scale_inv.data.copy_(scale_inv if noop is None else earlier.scale_inv.where(noop == 1, scale_inv))
        return earlier

    def end_backward(self) -> None:
        step = self._step or _Step.current()
        assert step is not None
        step.amaxes[self._member.group][self._member.place].append(self._amaxes)
