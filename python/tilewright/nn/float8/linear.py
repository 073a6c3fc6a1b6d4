"""The layer: its options, its state, and the shapes and dtypes around its products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torch.types import Device

from ._delayed import Delayed, Membership, ScaleGroup
from ._products import Float8Products, product
from ._recipes import INPUT, STATELESS, WEIGHT, Casts, Recipe

RECIPES = ("delayed", *STATELESS)
_STATE = ("amax_history", "scale", "scale_inv")


def check_options(recipe: str, history_length: int, margin: int, process_group: "dist.ProcessGroup | None") -> None:
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}")
    if not isinstance(history_length, int) or history_length < 1:
        raise ValueError(f"history_length must be a positive integer, got {history_length!r}")
    if not isinstance(margin, int) or abs(margin) > 100:
        raise ValueError(f"margin must be an integer within -100..100, got {margin!r}")
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be None or a ProcessGroup that includes this rank, got {process_group!r}")


def check_first_flag(name: str, flag: bool | Tensor | None) -> None:
    if not (flag is None or isinstance(flag, bool) or (isinstance(flag, Tensor) and flag.numel() == 1)):
        got = f"shape {list(flag.shape)}" if isinstance(flag, Tensor) else repr(flag)
        raise TypeError(f"{name} must be None, a bool or a tensor of one element, got {got}")


def _padded(tensor: Tensor, *multiples: int) -> Tensor:
    """With zeros, and never empty."""
    extra = [-size % step if size else step for size, step in zip(tensor.shape, multiples, strict=True)]
    return pad(tensor, [side for size in extra[::-1] for side in (0, size)]) if any(extra) else tensor


class Float8Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with FP8 operands in all three products. Parameters and results keep their dtypes.

    Args:
        recipe: ``"delayed"``, ``"current"``, ``"rowwise"``, ``"blockwise"`` or ``"mxfp8"``. The other options are for
            the first, which alone has a state.
        history_length: A scale comes from the largest amax of so many backward passes.
        margin: Leaves room for values of ``2 ** margin`` times that amax.
        process_group: Its ranks share their amaxes at the end of each backward pass. ``None`` means the default
            group, if there is one.
        reduce_amax: ``False`` keeps the amaxes to this process.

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
        self._take_recipe(recipe, history_length, ScaleGroup(margin, process_group, reduce_amax))

    def _take_recipe(self, recipe: str, history_length: int, group: ScaleGroup) -> None:
        self.recipe = recipe
        self._is_first_microbatch: bool | Tensor | None = None
        self._weight_casts: Casts | None = None
        if earlier := vars(self).pop("_membership", None):
            del earlier.group.layers[earlier.place], self.amax_history, self.scale, self.scale_inv
        if recipe == "delayed":
            self._membership = Membership(group, len(group.layers))
            group.layers[self._membership.place] = self
            self._start_history(history_length, self.weight.device)

    def _start_history(self, length: int, device: torch.device) -> None:
        self.register_buffer("amax_history", torch.zeros(3, length, dtype=torch.float32, device=device))
        self.register_buffer("scale", self.amax_history.new_ones(3))
        self.register_buffer("scale_inv", self.amax_history.new_ones(3))
        self._membership.has_history = [False] * 3

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._weight_casts = None
        if hasattr(self, "amax_history"):
            self._start_history(self.amax_history.shape[1], self.weight.device)

    def forward(self, input: Tensor, is_first_microbatch: bool | Tensor | None = None) -> Tensor:
        """Maps ``[..., in_features]`` to ``[..., out_features]``.

        Args:
            is_first_microbatch: ``True`` keeps the weight's casts, and ``False`` promises that the weight has not
                changed since, and uses them again. As a tensor on the layer's device it is read there, so one CUDA
                graph serves both cases.
        """
        check_first_flag("is_first_microbatch", is_first_microbatch)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input must have shape [..., {self.in_features}], got {list(input.shape)}")
        if input.device != self.weight.device:
            raise ValueError(f"input must be on the weight's device, {self.weight.device}, got {input.device}")
        dtype = input.dtype
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        elif dtype != self.weight.dtype:
            raise ValueError(f"input must have the weight's dtype, {self.weight.dtype}, got {dtype}")
        first = self._is_first_microbatch if is_first_microbatch is None else is_first_microbatch
        if self.recipe == "delayed":
            return self._run_delayed(input, dtype, first)
        return self._run(STATELESS[self.recipe], input, dtype, first)

    # A compiled backward pass could not ask autograd for the update at its end.
    @torch._disable_dynamo
    def _run_delayed(self, input: Tensor, dtype: torch.dtype, first: bool | Tensor | None) -> Tensor:
        return self._run(Delayed(self), input, dtype, first)

    def _run(self, recipe: Recipe, input: Tensor, dtype: torch.dtype, first: bool | Tensor | None) -> Tensor:
        tokens, step = input.shape[:-1].numel(), recipe.feature_multiple
        x = _padded(input.reshape(tokens, self.in_features), recipe.token_multiple, step)
        weight, bias = _padded(self.weight, step, step), None if self.bias is None else _padded(self.bias, step)
        training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
        if first is None:
            # Casts that lived until the backward pass would undo FSDP's sharding of the weights.
            keep = training and x.requires_grad and not getattr(self, "_is_fsdp_managed_module", False)
            casts = recipe.cast(weight.detach(), WEIGHT, keep)
        else:
            casts = self._shared_casts(recipe, weight.detach(), first)
        if training:
            out = Float8Products.apply(x, weight, bias, recipe, dtype, casts)
        else:
            out = product(recipe, recipe.cast(x, INPUT, False), casts, bias, dtype)
        if out.shape != (tokens, self.out_features):
            out = out[:tokens, : self.out_features].contiguous()
        # As torch.matmul does. Changing a view in place would lose the hook that FSDP has put on it.
        return torch.ops.aten._unsafe_view(out, [*input.shape[:-1], self.out_features])

    def _shared_casts(self, recipe: Recipe, weight: Tensor, first: bool | Tensor) -> Casts:
        if self._weight_casts is None:
            self._weight_casts = recipe.cast(weight, WEIGHT, True)
        elif first is not False:
            noop = None if first is True else first.reshape(()).logical_not().to(weight.device, torch.float32)
            self._weight_casts = recipe.recast(weight, self._weight_casts, noop)
        return self._weight_casts

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Float8Linear":
        """The state follows the layer's device, but keeps its dtype and its values, even under `to_empty`."""
        before = {name: getattr(self, name) for name in _STATE if hasattr(self, name)}
        super()._apply(fn, recurse)
        self._weight_casts = None
        if before and before["scale"].is_meta:
            self._start_history(self.amax_history.shape[1], self.scale.device)
        else:
            for name, tensor in before.items():
                setattr(self, name, tensor.to(getattr(self, name).device))
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        self._weight_casts = None
        if self.recipe != "delayed":
            return
        keys = [prefix + name for name in _STATE]
        if any(key in state for key in keys):
            for name in _STATE:  # `assign=True` takes the checkpoint's dtype
                setattr(self, name, getattr(self, name).float())
            self._membership.has_history, self._membership.history_changed = [False] * 3, True
        elif prefix + "weight" in state:  # a plain nn.Linear's
            missing[:] = [key for key in missing if key not in keys]
            self._start_history(self.amax_history.shape[1], self.weight.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weight_casts": None, "_is_first_microbatch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.recipe == "delayed":
            self._membership.group.layers[self._membership.place] = self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
