"""Attention with a deterministic backward pass. The names and meanings are FlashAttention's."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import (
    below_autograd,
    call,
    follow_autocast,
    register_as_first_result,
    register_as_last_derivative,
    register_for_inference,
    register_function,
)

_padded = torch.ops.tilewright.attention_with_lse.default
_packed = torch.ops.tilewright.attention_varlen_with_lse.default
_paged = torch.ops.tilewright.attention_paged_with_lse.default
_padded_out = torch.ops.tilewright.attention.default
_packed_out = torch.ops.tilewright.attention_varlen.default
_paged_out = torch.ops.tilewright.attention_paged.default
_backward = torch.ops.tilewright._attention_backward.default


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _refusing_dropout_p(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """flash-attn 2 has `dropout_p` in the place of `softmax_scale`, and `softmax_scale` in that of `causal`."""
    place = function.__code__.co_varnames.index("softmax_scale")

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if len(args) > place:
            value, *rest = args[place : place + 2]
            is_followed_by_scale = not isinstance(rest[0], int) if rest else "softmax_scale" in kwargs
            if is_followed_by_scale or value == 0 or (value == 0.1 and not rest):  # the usual rates of dropout
                raise ValueError(
                    f"{function.__name__}: argument {place + 1} is softmax_scale, got {value!r}, which reads as "
                    "FlashAttention's dropout_p. Pass the options by keyword, or use tilewright.integrations.flash_attn"
                )
        return function(*args, **kwargs)

    return checked


def _dropout_seed(q: Tensor) -> Tensor:
    """The operators are pure functions of it. So seeding, checkpointing and CUDA graphs work as for any of torch's."""
    return torch.randint(1 << 62, [1], dtype=torch.int64, device=q.device)


@_refusing_dropout_p
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    dropout_p: float = 0.0,
    key_offset: Tensor | None = None,
) -> Tensor:
    """``softmax(softmax_scale * q @ k.T) @ v`` for each head. A query that sees no key gives 0.

    Args:
        q: ``[B, Sq, Hq, D]``, in bfloat16 or float16; on the CPU also float32 or float64. ``D`` is a multiple of 8,
            up to 256.
        k: ``[B, Sk, Hkv, D]``. Query head ``h`` reads key head ``h // (Hq / Hkv)``.
        v: ``[B, Sk, Hkv, Dv]``, where ``Dv`` may differ from ``D``.
        softmax_scale: ``D ** -0.5`` by default.
        causal: Sets the window's right side to 0.
        window_size: ``(left, right)``. Query ``i`` sees the keys from ``left`` before to ``right`` after key
            ``i + Sk - Sq``. A negative side has no bound.
        softcap: If positive, a score becomes ``softcap * tanh(score / softcap)``.
        deterministic: Whether the gradient of ``q`` has the same bits on every run. All other results always do.
        key_start: ``[B]``, int32: each batch entry's first key. The keys outside may hold anything.
        key_end: ``[B]``, int32: where each entry's keys end. It takes the place of ``Sk`` in the window. Or both are
            ``[B, Sq]``: a range for each query, within the window, with neither end decreasing along the queries.
        dropout_p: The share of the weights to drop, drawn from torch's generator. Pass 0 outside training.
        key_offset: ``[B]``, int32: how many keys a sliding cache has dropped before each entry's first. Only
            :class:`batch_invariant` needs it.

    Returns:
        ``[B, Sq, Hq, Dv]``.

    Example:
        >>> q = torch.zeros(1, 3, 1, 8)
        >>> v = torch.tensor([0.0, 2.0, 7.0]).view(1, 3, 1, 1).expand(1, 3, 1, 8)
        >>> attention(q, q, v, causal=True)[0, :, 0, 0].tolist()
        [0.0, 1.0, 3.0]
    """
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention(q, k, v, *options, key_start, key_end, dropout_p, seed, key_offset)
    return call(_padded_out, q, k, v, *options, key_start, key_end, dropout_p, seed, key_offset)


@_refusing_dropout_p
def attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    dropout_p: float = 0.0,
    key_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`attention`, and the natural logarithm of each row's sum of exponentials. Both are differentiable.

    Returns:
        The output, and ``lse``: ``[B, Hq, Sq]`` in float32, or in float64 for float64 inputs. It is ``-inf`` for a
        query that sees no key.

    Example:
        >>> q = torch.zeros(1, 3, 1, 8)
        >>> attention_with_lse(q, q, q, causal=True)[1].exp().round().tolist()
        [[[1.0, 2.0, 3.0]]]
    """
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention_with_lse(
            q, k, v, *options, key_start, key_end, dropout_p, seed, key_offset
        )
    return call(_padded, q, k, v, *options, key_start, key_end, dropout_p, seed, key_offset)


@_refusing_dropout_p
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    dropout_p: float = 0.0,
    key_offset: Tensor | None = None,
) -> Tensor:
    """:func:`attention` within each of some sequences that are packed end to end. Tokens after the last give 0.

    Args:
        q: ``[total_q, Hq, D]``.
        k: ``[total_k, Hkv, D]``.
        v: ``[total_k, Hkv, Dv]``.
        cu_seqlens_q: ``[B + 1]``, int32, non-decreasing from 0: sequence ``b`` has the queries from entry ``b`` to
            entry ``b + 1``. Bad entries raise on the CPU; on a GPU they fill the results with NaN.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: At least the most queries in a sequence. A smaller value counts as a bad entry.
        max_seqlen_k: The same for the keys.

    Example:
        >>> q, cu_seqlens = torch.zeros(3, 1, 8), torch.tensor([0, 2, 3], dtype=torch.int32)
        >>> v = torch.tensor([0.0, 2.0, 7.0]).view(3, 1, 1).expand(3, 1, 8)
        >>> attention_varlen(q, q, v, cu_seqlens, cu_seqlens, 2, 2)[:, 0, 0].tolist()
        [1.0, 1.0, 7.0]
    """
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention_varlen(q, k, v, *sequences, *options, dropout_p, seed, key_offset)
    return call(_packed_out, q, k, v, *sequences, *options, dropout_p, seed, key_offset)


@_refusing_dropout_p
def attention_varlen_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    dropout_p: float = 0.0,
    key_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`attention_varlen`, and ``lse`` as in :func:`attention_with_lse`, of shape ``[Hq, total_q]``.

    Example:
        >>> q, cu_seqlens = torch.zeros(3, 1, 8), torch.tensor([0, 2], dtype=torch.int32)
        >>> attention_varlen_with_lse(q, q, q, cu_seqlens, cu_seqlens, 2, 2)[1].exp().round().tolist()
        [[2.0, 2.0, 0.0]]
    """
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention_varlen_with_lse(
            q, k, v, *sequences, *options, dropout_p, seed, key_offset
        )
    return call(_packed, q, k, v, *sequences, *options, dropout_p, seed, key_offset)


def attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    max_seqlen_q: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    dropout_p: float = 0.0,
) -> Tensor:
    """:func:`attention_varlen` over keys and values that lie in pages. It has no gradient.

    Args:
        q: ``[total_q, Hq, D]``. Prompts and single tokens may mix.
        k_cache: ``[pages, page_size, Hkv, D]``. The size is a multiple of 16, unless each sequence has one page.
        v_cache: ``[pages, page_size, Hkv, Dv]``.
        block_table: ``[B, most pages]``, int32: each sequence's pages in order. Entries past its end are not read.
        cache_seqlens: ``[B]``, int32: each sequence's keys. The new ones count, and must be in the cache already.

    Example:
        >>> v_cache = torch.arange(3.0).view(3, 1, 1, 1).expand(3, 16, 1, 8)
        >>> table, cu_seqlens_q, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([[2, 0, -1]], [0, 1], [32]))
        >>> attention_paged(torch.zeros(1, 1, 8), v_cache, v_cache, table, cu_seqlens_q, lengths, 1)[0, 0, 0].item()
        1.0
    """
    sequences = (block_table, cu_seqlens_q, cache_seqlens, max_seqlen_q)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention_paged(q, k_cache, v_cache, *sequences, *options, dropout_p, seed)
    return call(_paged_out, q, k_cache, v_cache, *sequences, *options, dropout_p, seed)


def attention_paged_with_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    max_seqlen_q: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = True,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """:func:`attention_paged`, and ``lse`` as in :func:`attention_with_lse`, of shape ``[Hq, total_q]``.

    Example:
        >>> cache = torch.zeros(1, 16, 1, 8)
        >>> table, cu_seqlens_q, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([[0]], [0, 1], [5]))
        >>> attention_paged_with_lse(cache[0, :1], cache, cache, table, cu_seqlens_q, lengths, 1)[1].exp().round()
        tensor([[5.]])
    """
    sequences = (block_table, cu_seqlens_q, cache_seqlens, max_seqlen_q)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    seed = _dropout_seed(q) if dropout_p > 0 else None
    if is_scripting():
        return torch.ops.tilewright.attention_paged_with_lse(q, k_cache, v_cache, *sequences, *options, dropout_p, seed)
    return call(_paged, q, k_cache, v_cache, *sequences, *options, dropout_p, seed)


def _fake_forward(op: str, rank: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        # The real kernel checks the rest, when the traced program runs.
        if q.dim() != rank:
            raise RuntimeError(f"{op}: q must be {rank}-D, got shape {list(q.shape)}")
        *batch, rows, heads, _dim = q.shape
        lse = q.new_empty((*batch, heads, rows), dtype=torch.promote_types(q.dtype, torch.float32))
        return q.new_empty((*batch, rows, heads, v.shape[-1])), lse

    return fake


@torch.library.register_fake(_backward)
def _backward_fake(
    grad_out: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class _SavesForBackward(torch.autograd.Function):
    """`forward` saves q, k, v, both results, both bounds and the seed, and in `ctx.options` the other arguments."""

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *saved, seed = ctx.saved_tensors
        grad_out = torch.zeros_like(saved[3]) if grad_out is None else grad_out
        grads = call(_backward, grad_out, grad_lse, *saved, *ctx.options, seed)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


class Attention(_SavesForBackward):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        out, lse = below_autograd(_padded, q, k, v, *rest)
        *options, key_start, key_end, dropout_p, seed, _ = rest
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, out, lse, key_start, key_end, seed)
        ctx.options = (q.shape[1], k.shape[1], *options, dropout_p)
        return out, lse


class AttentionVarlen(_SavesForBackward):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        out, lse = below_autograd(_packed, q, k, v, *rest)
        cu_seqlens_q, cu_seqlens_k, *ctx.options, seed, _ = rest
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seed)
        return out, lse


torch.library.register_fake(_padded, _fake_forward("attention", 4))
torch.library.register_fake(_packed, _fake_forward("attention_varlen", 3))
register_function(_padded, Attention)
register_function(_packed, AttentionVarlen)
register_for_inference(_paged, _fake_forward("attention_paged", 3))
register_as_last_derivative(_backward, "attention has no second derivative")
follow_autocast(_padded)
follow_autocast(_packed)
follow_autocast(_paged)
register_as_first_result(_padded_out, _padded)
register_as_first_result(_packed_out, _packed)
register_as_first_result(_paged_out, _paged)
