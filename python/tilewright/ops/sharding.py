"""Runs an operator on DTensors: each rank calls it on its shards, and autograd follows through the conversions."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .offsets import fits, guarded
from .torch_private import OpOverload, arguments_of
from .transforms import public_name


@dataclass(frozen=True)
class Rule:
    """Letters name the dimensions, as in einsum. `.` stands for the first argument's leading ones.

    A letter in `splits` may be sharded. If a result lacks it, each rank's is a part of a sum.
    """

    arguments: dict[str, str]
    results: list[str]
    splits: str


def _rowwise(results: int = 1, **arguments: str) -> Rule:
    return Rule(arguments, [".w"] * results, ".")


_HEADS = "h"  # the one letter whose sizes differ between arguments
_RANGES = {"key_start": "bs", "key_end": "bs", "key_offset": "b"}
_RULES = {
    "linear": Rule({"x": ".k", "weight": "nk", "bias": "n"}, [".n"], ".nk"),
    "pq2_linear": Rule({"x": ".k", "packed": "np", "bias": "n"}, [".n"], ".n"),
    "segment_matmul": Rule({"inputs": "mk", "other": "gkn", "bias": "gn"}, ["mn"], "mgkn"),
    "hadamard": _rowwise(x=".w"),
    "rms_norm": _rowwise(x=".w", weight="w"),
    "rms_norm_hadamard": _rowwise(x=".w", weight="w"),
    "add_rms_norm_hadamard": _rowwise(2, x=".w", residual=".w", weight="w"),
    "swiglu": Rule({"gate": ".w", "up": ".w"}, [".w"], ".w"),
    "swiglu_hadamard": _rowwise(gate=".w", up=".w"),
    "attention": Rule({"q": "bshd", "k": "bthd", "v": "bthe", **_RANGES}, ["bshe", "bhs"], "bh"),
    "attention_varlen": Rule({"q": "shd", "k": "thd", "v": "the"}, ["she", "hs"], "h"),
    "attention_paged": Rule({"q": "shd", "k_cache": "pthd", "v_cache": "pthe"}, ["she", "hs"], "h"),
}


_PLAIN = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, list, torch.dtype}


def _is_dtensor(value: Any) -> bool:
    """Without importing the class, which takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_sharded(op: OpOverload, args: tuple[Any, ...]) -> bool:
    return not _PLAIN.issuperset(map(type, args)) and any(map(_is_dtensor, args)) and public_name(op) in _RULES


@dataclass
class _Layout:
    """Which letter each dimension of the mesh splits, if any."""

    mesh: Any
    sizes: dict[str, int]
    letters: list[str | None] = field(default_factory=list)

    def placements(self, dims: str, lacking: Any) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [
            Replicate() if letter is None else Shard(dims.index(letter)) if letter in dims else lacking
            for letter in self.letters
        ]

    def parts(self, letter: str) -> list[tuple[int, int]]:
        """For each dimension of the mesh that splits it: this rank's place, and the number of places."""
        places = zip(self.mesh.get_coordinate(), self.mesh.shape, strict=True)
        return [place for place, own in zip(places, self.letters, strict=False) if own == letter]

    def span(self, letter: str) -> tuple[int, int]:
        """Where this rank's shard starts, and its size, as torch.chunk cuts."""
        start, size = 0, self.sizes[letter]
        for place, count in self.parts(letter):
            chunk = -(-size // count)
            skipped = min(place * chunk, size)
            start, size = start + skipped, min(chunk, size - skipped)
        return start, size


def _choose_layout(name: str, splits: str, tensors: dict[str, Any], dims: dict[str, str]) -> _Layout:
    """The largest sharded argument stays where it is."""
    from torch.distributed.tensor import Shard

    sharded = sorted((key for key in dims if _is_dtensor(tensors[key])), key=lambda key: -tensors[key].numel())
    layout, heads = _Layout(next(filter(_is_dtensor, tensors.values())).device_mesh, {}), []
    for key, letters in dims.items():
        for letter, size in zip(letters, tensors[key].shape, strict=True):
            if letter == _HEADS:
                heads.append(size)
            elif layout.sizes.get(letter, size) != size:  # shards could hide it, or fail on one rank alone
                expected = f"size {layout.sizes[letter]} in dimension {letters.index(letter)}"
                raise RuntimeError(f"{name}: {key} must have {expected}, got shape {list(tensors[key].shape)}")
            layout.sizes.setdefault(letter, size)
    for mesh_dim, count in enumerate(layout.mesh.shape):
        head_parts = count * math.prod(count for _, count in layout.parts(_HEADS))
        allowed = splits.replace(_HEADS, "") if any(size % head_parts for size in heads) else splits
        placed = [(key, tensors[key].placements[mesh_dim]) for key in sharded]
        letters_held = [dims[key][placement.dim] for key, placement in placed if type(placement) is Shard]
        layout.letters.append(next((letter for letter in letters_held if letter in allowed), None))
    return layout


def _name_dimensions(name: str, rule: Rule, tensors: dict[str, Tensor]) -> tuple[str, dict[str, str]]:
    """The letters that `.` stands for, and each argument's."""
    first = tensors[next(iter(rule.arguments))]
    leading, dims = "0123456789"[: max(first.dim() - 1, 0)], {}
    for key, tensor in tensors.items():
        if (letters := rule.arguments.get(key)) is None:
            continue
        letters = letters[: tensor.dim()] if key in _RANGES else letters.replace(".", leading)
        if tensor.dim() != len(letters):
            raise RuntimeError(f"{name}: {key} must be {len(letters)}-D, got shape {list(tensor.shape)}")
        if tensor.is_floating_point() and not _is_dtensor(tensor):
            raise TypeError(f"{name}: {key} must be a DTensor, as another argument is, got a plain tensor")
        if key != "q" and _HEADS in letters and tensor.shape[-2] == 1:  # every rank needs a lone key head
            letters = letters.replace(_HEADS, "o")
        dims[key] = letters
    return leading, dims


def _local_ptr(ptr: Tensor, layout: _Layout) -> Tensor:
    if ptr.shape != (layout.sizes["g"] + 1,):
        raise RuntimeError(f"segment_matmul: ptr must have shape [{layout.sizes['g'] + 1}], got {list(ptr.shape)}")
    (first_group, groups), (first_row, rows) = layout.span("g"), layout.span("m")
    own = (ptr[first_group : first_group + groups + 1] - first_row).clamp(0, rows)
    return guarded(own, fits(ptr, layout.sizes["m"]))


def _local_seed(seed: Tensor, layout: _Layout) -> Tensor:
    """Ranks that hold the same shard drop the same weights, and others do not, however each was seeded."""
    from torch.distributed.tensor import DTensor, Partial

    mesh, shard = layout.mesh, 0
    for place, count in layout.parts("b") + layout.parts(_HEADS):
        shard = shard * count + place
    return DTensor.from_local(seed // mesh.size(), mesh, [Partial()] * mesh.ndim).full_tensor() + shard


def run_on_shards(op: OpOverload, args: tuple[Any, ...]) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    rule = _RULES[name := public_name(op)]
    given = dict(zip(arguments_of(op), args, strict=True))
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    leading, dims = _name_dimensions(name, rule, tensors)
    layout = _choose_layout(name, rule.splits.replace(".", leading), tensors, dims)
    mesh = layout.mesh

    for key, tensor in tensors.items():
        if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
            raise ValueError(f"{name}: {key} must be on the other arguments' {mesh}, got {tensor.device_mesh}")
        if key in dims:
            whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)
            wanted = layout.placements(dims[key], Replicate())
            # Even where nothing moves, it sums the gradient's parts.
            placed = (
                whole.redistribute(mesh, wanted)
                if torch.is_grad_enabled() or wanted != list(whole.placements)
                else whole
            )
            given[key] = placed.to_local(grad_placements=layout.placements(dims[key], Partial()))
        elif isinstance(tensor, DTensor):
            given[key] = tensor.full_tensor()
    if "bias" in tensors and (parts := layout.parts("k")):  # one term of the sum brings it
        given["bias"] = torch.where(
            given["bias"].new_full((), not any(place for place, _ in parts), dtype=torch.bool), given["bias"], 0
        )
    if "ptr" in tensors and {"m", "g"} & set(layout.letters):
        given["ptr"] = _local_ptr(given["ptr"], layout)
    if "dropout_seed" in tensors:
        given["dropout_seed"] = _local_seed(given["dropout_seed"], layout)

    def joined(local: Tensor, letters: str) -> Tensor:
        letters = letters.replace(".", leading)
        whole = torch.empty([layout.sizes[letter] for letter in letters], device="meta")
        placements = layout.placements(letters, Partial())
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

    results = op(*given.values())
    return tuple(map(joined, results, rule.results)) if isinstance(results, tuple) else joined(results, rule.results[0])
