"""The layer: its options, its state, and the shapes and dtypes around its GEMMs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torch.types import Device

from ...ops.library import is_exporting
from ...ops.torch_private import is_managed_by_fsdp, not_compiled
from ...ops.transforms import refuse_transforms
from ._delayed import CompiledHistory, EagerHistory, History, Membership, ScaleGroup, State
from ._gathered import plain
from ._gemms import Float8Gemms, infer
from ._microbatches import Flag, SharedCasts, can_share, check_flag
from ._recipes import RECIPES, Recipe

_STATE = State._fields


def check_options(recipe: str, history_length: int, margin: int, process_group: "dist.ProcessGroup | None") -> None:
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}")
    if not isinstance(history_length, int) or history_length < 1:
        raise ValueError(f"history_length must be a positive integer, got {history_length!r}")
    if not isinstance(margin, int) or abs(margin) > 100:
        raise ValueError(f"margin must be an integer within -100..100, got {margin!r}")
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be None or a ProcessGroup that includes this rank, got {process_group!r}")


class Float8Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with FP8 operands in all three GEMMs. Parameters and results keep their dtypes.

    Args:
        recipe: ``"delayed"``, ``"current"``, ``"rowwise"``, ``"blockwise"`` or ``"mxfp8"``. The other options are for
            the first, which alone has a state.
        history_length: A cast tries the scale of the largest amax of so many backward passes. If that proves too large
            or far too small, the cast is redone.
        margin: Leaves room for values of ``2 ** margin`` times that amax.
        process_group: Its ranks share their amaxes at the end of each backward pass. No result needs that: it
            keeps their buffers equal.
        reduce_amax: ``False`` keeps the amaxes to this process, whatever the group.

    Example:
        >>> layer = Float8Linear(32, 8)
        >>> layer(torch.full((5, 32), 7.0)).sum().backward()
        >>> layer.scale[0].item()  # takes the input's amax to 448
        64.0
    """

    # Each has a row or an entry for the input, the weight and the output's gradient.
    amax_history: Tensor
    scale: Tensor
    scale_inv: Tensor
    _gathers_in_float8 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "delayed",
        history_length: int = 64,
        margin: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        reduce_amax: bool = True,
    ) -> None:
        check_options(recipe, history_length, margin, process_group)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._take_recipe(recipe, history_length, ScaleGroup(margin, process_group if reduce_amax else None))

    def _take_recipe(self, recipe: str, history_length: int, group: ScaleGroup) -> None:
        self.recipe = recipe
        self._is_first_microbatch: Flag = None
        self._shared_casts: SharedCasts | None = None
        # A replay would write to whichever tensor had got their memory, so they live as long as the layer.
        self._written_by_graphs: set[Tensor] = vars(self).get("_written_by_graphs", set())
        if earlier := vars(self).pop("_membership", None):
            del earlier.group.layers[earlier.place], self.amax_history, self.scale, self.scale_inv
        if recipe == "delayed":
            self._membership = Membership(group, len(group.layers))
            group.layers[self._membership.place] = self
            self._start_history(history_length, self.weight.device)

    @torch.inference_mode(False)
    def _start_history(self, length: int, device: torch.device) -> None:
        self.register_buffer("amax_history", torch.zeros(3, length, dtype=torch.float32, device=device))
        self.register_buffer("scale", self.amax_history.new_ones(3))
        self.register_buffer("scale_inv", self.amax_history.new_ones(3))

    def _forget_history(self) -> None:
        """In place if possible, so that a CUDA graph goes on with the layer's own buffers."""
        if self.scale.device != self.weight.device:
            self._start_history(self.amax_history.shape[1], self.weight.device)
        else:
            self.amax_history.zero_()
            self.scale.fill_(1)
            self.scale_inv.fill_(1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "amax_history"):
            self._forget_history()

    def forward(self, input: Tensor, is_first_microbatch: Flag = None) -> Tensor:
        """Maps ``[..., in_features]`` to ``[..., out_features]``.

        Args:
            is_first_microbatch: ``True`` keeps the weight's casts, and ``False`` uses them again, unless the weight has
                been updated since. It may be a tensor.
        """
        check_flag("is_first_microbatch", is_first_microbatch)
        refuse_transforms("Float8Linear", input, self.weight, self.bias)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input must have shape [..., {self.in_features}], got {list(input.shape)}")
        if input.device != self.weight.device:
            raise ValueError(f"input must be on the weight's device, {self.weight.device}, got {input.device}")
        if hasattr(self.weight, "device_mesh"):
            from ._tensor_parallel import run_on_shards  # DTensor takes a second to import

            self._keep_state_local()
            return run_on_shards(partial(self._linear, first=None), input, self.weight, self.bias)
        first = self._is_first_microbatch if is_first_microbatch is None else is_first_microbatch
        return self._linear(input, self.weight, self.bias, first)

    def _keep_state_local(self) -> None:
        """`parallelize_module` makes replicated DTensors of buffers, but each rank's history is of its own shards."""
        if self.recipe == "delayed" and hasattr(self.scale, "to_local"):
            for name in _STATE:
                setattr(self, name, getattr(self, name).to_local())

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None, first: Flag) -> Tensor:
        dtype = input.dtype
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        elif dtype != weight.dtype:
            raise ValueError(f"input must have the weight's dtype, {weight.dtype}, got {dtype}")
        (out_features, in_features), step = weight.shape, 32 if self.recipe == "mxfp8" else 16
        extra_out, extra_in = (-size % step if size else step for size in (out_features, in_features))
        if not extra_out and not extra_in:
            return self._run(input, weight, bias, dtype, first)
        weight, bias = pad(weight, (0, extra_in, 0, extra_out)), None if bias is None else pad(bias, (0, extra_out))
        # A copy: changing a view in place would lose the hook that FSDP has put on it.
        return self._run(pad(input, (0, extra_in)), weight, bias, dtype, first)[..., :out_features].clone(
            memory_format=torch.contiguous_format
        )

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, first: Flag) -> Tensor:
        recipe = Recipe(self.recipe)
        history: History | None = None
        training = torch.is_grad_enabled() and (
            x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        training = training and not is_exporting()
        if self.recipe == "delayed":
            group, is_compiling = self._membership.group, torch.compiler.is_compiling()
            if is_compiling and training and group.process_group_name is not None:
                return self._run_eagerly(x, weight, bias, dtype, first)
            if self.scale.device != x.device and not is_compiling:  # as where a hook brings the weight for each call
                self._forget_history()
            recipe = Recipe(self.recipe, self.scale, group.margin)
            if training:
                history = (
                    CompiledHistory(State.of(self), group.margin) if is_compiling else EagerHistory(self._membership)
                )

        casts = shared = None
        # Casts that lived on would undo FSDP's sharding of the weights.
        if can_share(first, self.weight) and not is_managed_by_fsdp(self):
            casts = (shared := self._share(recipe, weight, bool(first))).casts
        elif self._gathers_in_float8:  # any other scale would round it a second time
            casts = Recipe("current").cast(weight, True, False)
        if not training:
            return infer(x, weight, bias, dtype, recipe, casts)
        out = Float8Gemms.apply(x, weight, bias, dtype, recipe, casts, history)[0]
        if shared is not None:
            out.register_hook(partial(shared.note_backward, self.weight))
        return out

    # The ranks exchange their amaxes at the end of a backward pass, which compiled code cannot ask for.
    _run_eagerly = not_compiled(_run)

    def _share(self, recipe: Recipe, padded_weight: Tensor, first: bool) -> SharedCasts:
        if first or self._shared_casts is None or not self._shared_casts.are_of(self.weight):
            self._shared_casts = SharedCasts(recipe.cast(padded_weight, True, True), self.weight)
        return self._shared_casts

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Float8Linear":
        """The state follows the layer's device, but keeps its dtype and its values, even under `to_empty`."""
        before = {name: getattr(self, name) for name in _STATE if hasattr(self, name)}
        super()._apply(fn, recurse)
        self._shared_casts = None
        if before and before["scale"].is_meta:
            self._start_history(self.amax_history.shape[1], self.scale.device)
        else:
            for name, tensor in before.items():
                setattr(self, name, tensor.to(getattr(self, name).device))
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._keep_state_local()
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._gathers_in_float8 and not keep_vars:
            state[prefix + "weight"] = plain(state[prefix + "weight"])

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        self._keep_state_local()
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        self._shared_casts = None
        if self.recipe != "delayed":
            return
        keys = [prefix + name for name in _STATE]
        if any(key in state for key in keys):
            for name in _STATE:  # `assign=True` takes the checkpoint's dtype
                setattr(self, name, getattr(self, name).float())
        elif prefix + "weight" in state:  # a plain nn.Linear's
            missing[:] = [key for key in missing if key not in keys]
            self._forget_history()

    def __getstate__(self) -> dict[str, Any]:
        unstored: dict[str, Any] = {"_shared_casts": None, "_is_first_microbatch": None, "_written_by_graphs": set()}
        return super().__getstate__() | unstored

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.recipe == "delayed":
            self._membership.group.layers[self._membership.place] = self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
