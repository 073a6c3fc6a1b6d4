"""The operators that run under torch.vmap."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import moe  # noqa: F401, which defines an operator
from .batching import Batch, Segments, Stacked, any_stacked, rule_for
from .moe_routing import MAX_EXPERTS

_ops = torch.ops.tilewright

# GEMMs and sums


@rule_for(_ops.segment_matmul.default)
def _segment_matmul(batch: Batch, inputs: Any, ptr: Any, other: Any, bias: Any, allow_tf32: Any) -> Tensor:
    if not any_stacked(ptr, other, bias):  # the samples take turns, row by row
        rows = batch.rows(inputs).transpose(0, 1)
        out = _ops.segment_matmul(
            rows.flatten(0, 1),
            ptr.to(torch.promote_types(ptr.dtype, torch.int64)) * batch.size,
            other,
            bias,
            allow_tf32,
        )
        return out.unflatten(0, rows.shape[:2]).transpose(0, 1)
    apart = any_stacked(other, bias)
    segments = Segments(batch, ptr, inputs, apart)
    weights = (batch.join(other), batch.join(bias)) if apart else (other, bias)
    return segments.restored(_ops.segment_matmul(segments.sorted(inputs), segments.ptr, *weights, allow_tf32))


@rule_for(_ops._segment_matmul_backward.default)
def _segment_matmul_backward(
    batch: Batch, grad: Any, ptr: Any, inputs: Any, other: Any, bias: bool, transposed: bool, allow_tf32: bool
) -> tuple[Tensor | None, ...]:
    of_inputs = None
    if other is not None:
        weights = Stacked(other.tensor.mT) if any_stacked(other) else other.mT
        of_inputs = _segment_matmul(batch, grad, ptr, weights, None, allow_tf32)
    if inputs is None and not bias:
        return of_inputs, None, None
    segments = Segments(batch, ptr, grad)
    _, *of_weights = _ops._segment_matmul_backward(
        segments.sorted(grad), segments.ptr, segments.sorted(inputs), None, bias, transposed, allow_tf32
    )
    return of_inputs, *map(batch.split, of_weights)


@rule_for(_ops.grouped_matmul.default)
def _grouped_matmul(batch: Batch, inputs: Any, others: Any, biases: Any, allow_tf32: Any) -> list[Tensor]:
    """Each sample's pairs are entries of the one list."""

    def entries(tensors: list[Any]) -> list[Tensor]:
        return [sample for tensor in tensors for sample in batch.stack(tensor).unbind()]

    outputs = _ops.grouped_matmul(entries(inputs), entries(others), biases and entries(biases), allow_tf32)
    return [torch.stack(outputs[first : first + batch.size]) for first in range(0, len(outputs), batch.size)]


@rule_for(_ops.linear.default)
def _linear(batch: Batch, x: Any, weight: Any, bias: Any, allow_tf32: Any = None) -> Any:
    x = batch.rows(x)
    if not any_stacked(weight, bias):
        return _ops.linear(x, weight, bias, allow_tf32)
    ptr = torch.arange(batch.size + 1, device=x.device) * x.shape[1:-1].numel()
    out = _ops.segment_matmul(x.flatten(0, -2), ptr, batch.stack(weight).mT, batch.stack(bias), allow_tf32)
    return out.unflatten(0, x.shape[:-1])


@rule_for(_ops.pq2_dequantize.default)
def _pq2_dequantize(batch: Batch, packed: Stacked, *options: Any) -> Any:
    return batch.split(_ops.pq2_dequantize(batch.join(packed), *options))


@rule_for(_ops.pq2_linear.default)
def _pq2_linear(batch: Batch, x: Any, packed: Any, bias: Any, *format: int) -> Any:
    if any_stacked(packed):
        return _linear(batch, x, Stacked(_pq2_dequantize(batch, packed, batch.stack(x).dtype, *format)), bias)
    out = _ops.pq2_linear(batch.rows(x), packed, None if any_stacked(bias) else bias, *format)
    return out + batch.by_rows(bias, out) if any_stacked(bias) else out


@rule_for(_ops._pq2_linear_backward.default)
def _pq2_linear_backward(batch: Batch, grad: Any, packed: Any, *format: int) -> Any:
    if any_stacked(packed):
        return _linear(batch, grad, Stacked(_pq2_dequantize(batch, packed, batch.stack(grad).dtype, *format).mT), None)
    return _ops._pq2_linear_backward(batch.rows(grad), packed, *format)


@rule_for(_ops.pq2_embedding.default)
def _pq2_embedding(batch: Batch, ids: Any, packed: Any, *options: Any) -> Any:
    if not any_stacked(packed):
        return _ops.pq2_embedding(batch.stack(ids), packed, *options)
    joined = batch.shifted(Stacked(batch.stack(ids)[:, None]), packed.tensor.shape[1], bad=-1)
    return _ops.pq2_embedding(joined, batch.join(packed), *options)


@rule_for(_ops.gather_sum.default)
def _gather_sum(batch: Batch, values: Any, index: Any, ptr: Any, weights: Any) -> Any:
    if not any_stacked(index, ptr, weights) and values.tensor.dim() == 3:  # the samples lie side by side
        out = _ops.gather_sum(values.tensor.transpose(0, 1).flatten(1), index, ptr, weights)
        return out.unflatten(1, (batch.size, values.tensor.shape[2])).transpose(0, 1)
    if any_stacked(values):
        index = Stacked(batch.split(batch.shifted(index, batch.rows(values).shape[1], bad=-1)))
        values = batch.join(values)
    segments = Segments(batch, ptr, index)
    return batch.split(_ops.gather_sum(values, segments.sorted(index), segments.ptr, segments.sorted(weights)))


# Norms and rotations. A fused operator runs in its steps if the samples do not share its parameters.


@rule_for(_ops.hadamard.default)
def _hadamard(batch: Batch, x: Any, block: int, signs: Any, inverse: bool) -> Any:
    x = batch.rows(x)
    if not any_stacked(signs):
        return _ops.hadamard(x, block, signs, inverse)
    signs = batch.by_rows(signs, x)
    factors = torch.where(signs.abs() == 1, signs, torch.nan).to(x.dtype)
    return _ops.hadamard(x, block) * factors if inverse else _ops.hadamard(x * factors, block)


@rule_for(_ops.rms_norm.default)
def _rms_norm(batch: Batch, x: Any, weight: Any, eps: float) -> Any:
    if not any_stacked(weight):
        return _ops.rms_norm(batch.rows(x), weight, eps)
    x = batch.rows(x)
    unit = _ops.rms_norm(x.float(), torch.ones(x.shape[-1], device=x.device), eps)
    return (unit * batch.by_rows(weight, x)).to(x.dtype)


@rule_for(_ops.rms_norm_hadamard.default)
def _rms_norm_hadamard(batch: Batch, x: Any, weight: Any, eps: float, block: int, signs: Any) -> Any:
    if not any_stacked(weight, signs):
        return _ops.rms_norm_hadamard(batch.rows(x), weight, eps, block, signs)
    return _hadamard(batch, Stacked(_rms_norm(batch, x, weight, eps)), block, signs, False)


@rule_for(_ops.add_rms_norm_hadamard.default)
def _add_rms_norm_hadamard(batch: Batch, x: Any, residual: Any, *rest: Any) -> Any:
    x, residual = batch.rows(x), batch.rows(residual)
    if not any_stacked(*rest):
        return _ops.add_rms_norm_hadamard(x, residual, *rest)
    if (x.shape, x.dtype) != (residual.shape, residual.dtype):
        expected, actual = (f"{each.dtype} of shape {list(each.shape[1:])}" for each in (x, residual))
        raise RuntimeError(f"{batch.name}: residual must be {expected}, as x is, got {actual}")
    total = x + residual
    return _rms_norm_hadamard(batch, Stacked(total), *rest), total


@rule_for(_ops.swiglu.default)
def _swiglu(batch: Batch, gate: Any, up: Any) -> Any:
    return _ops.swiglu(batch.rows(gate), batch.rows(up))


@rule_for(_ops.swiglu_hadamard.default)
def _swiglu_hadamard(batch: Batch, gate: Any, up: Any, block: int, signs: Any) -> Any:
    if not any_stacked(signs):
        return _ops.swiglu_hadamard(batch.rows(gate), batch.rows(up), block, signs)
    return _hadamard(batch, Stacked(_swiglu(batch, gate, up)), block, signs, False)


# Attention: each sample's sequences become entries of one batch.


def _one_seed(batch: Batch, seed: Any) -> Tensor | None:
    """A mask depends on the entry's place in the batch, so both passes must join the samples alike."""
    if isinstance(seed, Tensor):
        raise NotImplementedError(
            f"{batch.name}: dropout under vmap needs a mask for each sample, got one for all. Pass "
            "randomness='different', with the forward pass inside the vmap"
        )
    return None if seed is None else seed.tensor[0]


@rule_for(_ops.attention_with_lse.default)
def _attention(batch: Batch, *args: Any) -> tuple[Tensor, ...]:
    *others, seed, key_offset = args
    results = _ops.attention_with_lse(*map(batch.join, others), _one_seed(batch, seed), batch.join(key_offset))
    return tuple(map(batch.split, results))


def _packed_results(queries: Segments, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return queries.restored(out), queries.restored(lse.T).mT


@rule_for(_ops.attention_varlen_with_lse.default)
def _attention_varlen(batch: Batch, q: Any, k: Any, v: Any, cu_q: Any, cu_k: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    *options, seed, key_offset = rest
    queries, keys = Segments(batch, cu_q, q, from_zero=True), Segments(batch, cu_k, k, from_zero=True)
    tensors = queries.sorted(q), keys.sorted(k), keys.sorted(v), queries.ptr, keys.ptr
    results = _ops.attention_varlen_with_lse(*tensors, *options, _one_seed(batch, seed), batch.join(key_offset))
    return _packed_results(queries, *results)


@rule_for(_ops.attention_paged_with_lse.default)
def _attention_paged(
    batch: Batch, q: Any, k_cache: Any, v_cache: Any, table: Any, cu_q: Any, lengths: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    *options, seed = rest
    queries, pages = Segments(batch, cu_q, q, from_zero=True), (k_cache, v_cache, batch.join(table))
    if any_stacked(k_cache, v_cache):
        pages = batch.join(k_cache), batch.join(v_cache), batch.shifted(table, batch.rows(k_cache).shape[1], bad=-1)
    tensors = queries.sorted(q), *pages, queries.ptr, batch.join(lengths)
    return _packed_results(queries, *_ops.attention_paged_with_lse(*tensors, *options, _one_seed(batch, seed)))


for _name, _rule in [
    ("attention", _attention),
    ("attention_varlen", _attention_varlen),
    ("attention_paged", _attention_paged),
]:
    rule_for(getattr(_ops, _name).default)(lambda *args, rule=_rule: rule(*args)[0])


@rule_for(_ops._attention_backward.default)
def _attention_backward(batch: Batch, *args: Any) -> tuple[Tensor, ...]:
    grad_out, grad_lse, q, k, v, out, lse, cu_q, cu_k, *options, seed = args
    backward = partial(_ops._attention_backward, dropout_seed=_one_seed(batch, seed))
    if batch.stack(q).dim() == 5:
        return tuple(map(batch.split, backward(*map(batch.join, args[:-1]))))
    queries, keys = Segments(batch, cu_q, q), Segments(batch, cu_k, k)
    grad_lse, lse = (
        each if each is None else queries.sorted(Stacked(batch.stack(each).mT)).T for each in (grad_lse, lse)
    )
    tensors = queries.sorted(q), keys.sorted(k), keys.sorted(v), queries.sorted(out), lse, queries.ptr, keys.ptr
    grad_q, grad_k, grad_v = backward(queries.sorted(grad_out), grad_lse, *tensors, *options)
    return queries.restored(grad_q), keys.restored(grad_k), keys.restored(grad_v)


# Experts


def _joined_layer(batch: Batch, apart: bool, hidden: Any, index: Any, slots: Any, *weights: Any) -> tuple[Any, ...]:
    """With `apart`, each sample has experts of its own."""
    if not apart:
        return batch.join(hidden), batch.join(index), batch.join(slots), *weights
    experts = batch.rows(weights[0]).shape[1]
    if batch.size * experts > MAX_EXPERTS:
        raise RuntimeError(
            f"moe_experts: the samples may have {MAX_EXPERTS} experts between them, got {batch.size} times {experts}: "
            "pass vmap a chunk_size"
        )
    index = batch.stack(index)
    index = batch.shifted(Stacked(index.masked_fill(index == experts, -1)), experts, bad=-2)
    return batch.join(hidden), index, batch.join(slots), *map(batch.join, weights)


@rule_for(_ops.moe_experts.default)
def _moe_experts(batch: Batch, *args: Any) -> Any:
    return batch.split(_ops.moe_experts(*_joined_layer(batch, any_stacked(*args[3:]), *args)))


@rule_for(_ops._moe_experts_backward.default)
def _moe_experts_backward(batch: Batch, grad: Any, wanted: int, *args: Any) -> tuple[Tensor | None, ...]:
    apart = any_stacked(*args[3:]) or wanted >> 2 > 0
    return tuple(
        map(batch.split, _ops._moe_experts_backward(batch.join(grad), wanted, *_joined_layer(batch, apart, *args)))
    )
