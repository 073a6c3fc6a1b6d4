"""The formulas of torch's FlopCounterMode. They count as its own do: two for a multiply-add, in products alone."""

import math
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import moe  # noqa: F401, which defines an operator
from .library import with_defaults
from .torch_private import arguments_of

_COUNTER = "torch.utils.flop_counter"

Call = SimpleNamespace  # its arguments by name, and `out`, what it returned


def _gemm(rows: Tensor, cols: int) -> int:
    return 2 * rows.numel() * cols


def _present(*tensors: Tensor | None) -> int:
    return sum(tensor is not None for tensor in tensors)


def _segment_backward(call: Call) -> int:
    return sum(_gemm(call.grad, each.shape[1]) for each in (call.inputs, call.other) if each is not None)


def _experts(gemms: Callable[[Call], int]) -> Callable[[Call], int]:
    """`gemms` counts in units of the down projection. gate_up is two."""
    return lambda call: gemms(call) * 2 * call.top_k_index.numel() * math.prod(call.down.shape[1:])


def _wanted(call: Call, *places: int) -> int:
    """Of the gradients of hidden (0), gate_up (2) and down (3)."""
    return sum((call.wanted >> place & 1) * (1 if place == 3 else 2) for place in places)


def _lengths(tensor: Tensor, are_offsets: bool, most: int) -> list[int]:
    """A traced call has no values, and is counted at its limit."""
    if type(tensor) is not Tensor or tensor.is_meta:
        return [most] * (tensor.shape[0] - are_offsets)
    return (tensor.diff() if are_offsets else tensor).tolist()


def _attention(q: Tensor, v: Tensor, pairs: int, backward: bool = False) -> int:
    """As for torch's attention, masked pairs count too, and the backward pass forms the scores again."""
    scores, values = (3, 2) if backward else (1, 1)
    return 2 * pairs * q.shape[-2] * (scores * q.shape[-1] + values * v.shape[-1])


def _padded_pairs(q: Tensor, k: Tensor) -> int:
    return q.shape[0] * q.shape[1] * k.shape[1]


def _pairs(call: Call, cu_seqlens_q: Tensor, keys: list[int]) -> int:
    return sum(map(math.prod, zip(_lengths(cu_seqlens_q, True, call.max_seqlen_q), keys, strict=True)))


def _packed_pairs(call: Call, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> int:
    return _pairs(call, cu_seqlens_q, _lengths(cu_seqlens_k, True, call.max_seqlen_k))


def _paged(call: Call) -> int:
    keys = _lengths(call.cache_seqlens, False, call.block_table.shape[1] * call.k_cache.shape[1])
    return _attention(call.q, call.v_cache, _pairs(call, call.cu_seqlens_q, keys))


def _attention_backward(call: Call) -> int:
    is_packed = call.q.dim() == 3
    pairs = _packed_pairs(call, call.first_bounds, call.second_bounds) if is_packed else _padded_pairs(call.q, call.k)
    return _attention(call.q, call.v, pairs, backward=True)


_FORMULAS: dict[str, Callable[[Call], int]] = {
    "segment_matmul segment_matmul_fp8": lambda call: _gemm(call.inputs, call.other.shape[-1]),
    "_segment_matmul_backward": _segment_backward,
    "grouped_matmul": lambda call: sum(_gemm(a, b.shape[1]) for a, b in zip(call.inputs, call.others, strict=True)),
    "linear _float8_linear": lambda call: _gemm(call.x, call.weight.shape[0]),
    "_float8_linear_backward": lambda call: _present(call.x, call.weight) * _gemm(call.grad, call.in_features),
    "pq2_linear _pq2_frozen_linear": lambda call: _gemm(call.x, call.packed.shape[0]),
    "_pq2_linear_backward": lambda call: _gemm(call.grad, call.out.shape[-1]),
    "moe_experts _moe_experts_with_first": _experts(lambda call: 3),
    "_moe_down_backward": _experts(lambda call: 1 + _wanted(call, 3)),
    "_moe_gate_up_backward": _experts(lambda call: _wanted(call, 0, 2)),
    "_moe_fp8_backward": _experts(lambda call: 1 + _wanted(call, 0, 3)),
    "_moe_fp8_gate_up_gradient": _experts(lambda call: 2),
    "_moe_experts_backward": _experts(lambda call: 1 + _wanted(call, 0, 2, 3)),
    "attention attention_with_lse": lambda call: _attention(call.q, call.v, _padded_pairs(call.q, call.k)),
    "attention_varlen attention_varlen_with_lse": lambda call: _attention(
        call.q, call.v, _packed_pairs(call, call.cu_seqlens_q, call.cu_seqlens_k)
    ),
    "attention_paged attention_paged_with_lse": _paged,
    "_attention_step": lambda call: _attention(call.q, call.values, _padded_pairs(call.q, call.keys)),
    "_attention_backward": _attention_backward,
    # A token reads the state with its key, updates it, and reads it with its query.
    "gated_delta_rule _gated_delta_layer": lambda call: 3 * _gemm(call.v, call.q.shape[-1]),
}


def _by_position(op: Any, formula: Callable[[Call], int]) -> Callable[..., int]:
    names, completed = arguments_of(op), with_defaults(op)

    def count(*args: Any, out_val: Any = None, **kwargs: Any) -> int:
        return formula(Call(**{**dict(zip(names, completed(args), strict=True)), **kwargs, "out": out_val}))

    return count


def _register(counter: ModuleType) -> None:
    for names, formula in _FORMULAS.items():
        for packet in (getattr(torch.ops.tilewright, name) for name in names.split()):
            counter.register_flop_formula(packet, get_raw=True)(_by_position(packet.default, formula))


class _RegistersOnImport:
    """The counter's module imports Triton, which most programs can do without."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegistersOnImport)
