"""The experts of a mixture-of-experts layer, on one device or spread over a process group."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.types import Device

from ..ops.moe import moe_experts
from ._expert_parallel import run_on_owners

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss")


def check_recipe(recipe: str | None, hidden_size: int, intermediate_size: int) -> None:
    if recipe not in (None, "blockwise"):
        raise ValueError(f"recipe must be 'blockwise' or None, got {recipe!r}")
    if recipe and (hidden_size % 16 or intermediate_size % 16):
        raise ValueError(
            "with recipe 'blockwise', hidden_size and intermediate_size must be multiples of 16, "
            f"got {hidden_size} and {intermediate_size}"
        )


class Experts(torch.nn.Module):
    """The parameters of :func:`tilewright.moe_experts`, under the names that transformers gives them.

    Args:
        num_experts: Of all ranks together.
        bias: Whether both projections have one.
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"gpt_oss"``.
        limit: Clamps the gate from above, and the up projection on both sides.
        recipe: ``"blockwise"`` trains in FP8, as in :func:`tilewright.moe_experts`.
        process_group: Its ranks each hold an equal run of the experts, in rank order, and exchange tokens. All of them
            must then run each forward and backward pass, and a forward pass waits once for the device. The parameters
            are DTensors, with the gradients of the mean of the ranks' losses. In a ``DeviceMesh`` of two dimensions,
            each row is such a group, with a copy of all the experts.

    Example:
        >>> experts = Experts(num_experts=4, hidden_size=8, intermediate_size=16)
        >>> experts(torch.ones(3, 8), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.full((3, 2), 0.5)).shape
        torch.Size([3, 8])
    """

    recipe: str | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        limit: float | None = None,
        recipe: str | None = None,
        process_group: "ProcessGroup | DeviceMesh | None" = None,
    ) -> None:
        super().__init__()
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
        if limit is not None and not limit > 0:
            raise ValueError(f"limit must be positive or None, got {limit}")
        check_recipe(recipe, hidden_size, intermediate_size)
        self._ranks, held = None, num_experts
        if process_group is not None:
            from ._expert_shards import ExpertRanks  # DTensor takes a second to import

            self._ranks = ExpertRanks(process_group)
            held, left_over = divmod(num_experts, size := self._ranks.group.size())
            if left_over:
                raise ValueError(f"num_experts must be a multiple of process_group's {size} ranks, got {num_experts}")

        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.limit = None if limit is None else float(limit)
        self.recipe = recipe
        self.process_group = None if self._ranks is None else self._ranks.group

        def per_expert(*shape: int) -> torch.nn.Parameter:
            local = torch.empty(held, *shape, device=device, dtype=dtype)
            return torch.nn.Parameter(local) if self._ranks is None else self._ranks.parameter(local)

        self.gate_up_proj = per_expert(2 * intermediate_size, hidden_size)
        self.down_proj = per_expert(hidden_size, intermediate_size)
        self.gate_up_proj_bias = per_expert(2 * intermediate_size) if bias else None
        self.down_proj_bias = per_expert(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each expert's projections from the distribution of ``torch.nn.Linear``."""
        for weight, bias in ((self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias)):
            bound = weight.shape[-1] ** -0.5
            draw = partial(torch.nn.init.uniform_, a=-bound, b=bound)
            for parameter in [weight] if bias is None else [weight, bias]:
                if self._ranks is None:
                    draw(parameter)
                else:
                    self._ranks.fill(parameter, draw)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Maps ``[T, H]``, ``[T, k]`` and ``[T, k]`` to ``[T, H]``. An id of -1 or ``num_experts`` adds nothing."""
        # The operators would find these only after the other ranks have been sent the tokens.
        if hidden.dim() != 2 or hidden.shape[1] != self.hidden_size:
            raise ValueError(f"hidden must have shape [T, {self.hidden_size}], got {list(hidden.shape)}")
        if top_k_weights.shape != top_k_index.shape:
            raise ValueError(
                f"top_k_weights must have top_k_index's shape {list(top_k_index.shape)}, "
                f"got {list(top_k_weights.shape)}"
            )
        if self._ranks is not None:
            return run_on_owners(
                self._run_held, hidden, top_k_index, top_k_weights, self.num_experts, self._ranks.group
            )
        return self._run_held(hidden, top_k_index, top_k_weights)

    def _run_held(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        parameters = (self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias)
        if self._ranks is not None:
            parameters = self._ranks.held(parameters, hidden.dtype)
        return moe_experts(
            hidden, top_k_index, top_k_weights, *parameters, self.activation, self.limit, recipe=self.recipe
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        if self._ranks is None:
            return super()._apply(fn, recurse)
        for parameter in self.parameters():
            self._ranks.convert(parameter, fn)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self._ranks is not None:
            for name, parameter in self.named_parameters():
                if (key := prefix + name) in state:
                    state[key] = self._ranks.loadable(key, state[key], parameter)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        ranks = "" if self.process_group is None else f", ranks={self.process_group.size()}"
        recipe = "" if self.recipe is None else f", recipe={self.recipe!r}"
        return (
            f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, "
            f"bias={self.down_proj_bias is not None}, activation={self.activation!r}, limit={self.limit}{recipe}{ranks}"
        )


FoundExperts = Iterator[tuple[str, torch.nn.Module, tuple[int, int]]]


def _find_experts(model: torch.nn.Module) -> FoundExperts:
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            yield name, module, (module.hidden_size, module.intermediate_size)


# Each yields the name, the module and the two widths of those that pass their `recipe` to moe_experts.
EXPERT_FINDERS: list[Callable[[torch.nn.Module], FoundExperts]] = [_find_experts]


def expert_parallel_parameters(model: torch.nn.Module, mesh: "DeviceMesh | None" = None) -> set[torch.nn.Parameter]:
    """Those of each :class:`Experts` in ``model`` that has a process group, for ``fully_shard``'s ``ignored_params``.

    Args:
        mesh: That of ``fully_shard``, whose ranks the experts must span. By default it has all ranks.

    Example:
        >>> expert_parallel_parameters(Experts(4, 8, 16))
        set()
    """
    layers = (layer for layer in model.modules() if isinstance(layer, Experts) and layer.process_group is not None)
    parameters: set[Any] = {parameter for layer in layers for parameter in layer.parameters()}
    for parameter in parameters:
        parameter.check_spans(range(dist.get_world_size()) if mesh is None else mesh.mesh.flatten().tolist())
    return parameters
