"""The kernels of attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..ops import attention
from .plans import Explanation, Gpu, KernelChoice, device_info, dtype_name, host_module, named_arguments


def _layout(name: str, given: dict[str, Any]) -> Any:
    """The planner asks whether sequences are packed, and never where they are."""
    q, k, host, packed = given["q"], given["k"], host_module(), "cu_seqlens_q" in given
    rank = 3 if packed else 4
    if q.dim() != rank or k.dim() != rank or q.shape[-2] % k.shape[-2]:
        shapes = f"{list(q.shape)} and {list(k.shape)}"
        raise ValueError(f"{name}: q and k must be {rank}-D, and k's heads must divide q's, got shapes {shapes}")
    if dtype_name(q.dtype) not in host.DType.__members__:
        raise ValueError(f"{name}: q must be bfloat16 or float16 on a GPU, got {dtype_name(q.dtype)}")
    (query_rows, query_heads, dim), (key_rows, key_heads, _) = q.shape[-3:], k.shape[-3:]
    batch, sequences = (1, len(given["cu_seqlens_q"]) - 1) if packed else (len(q), len(q))
    longest = min(given.get("max_seqlen_q", query_rows), query_rows), min(given.get("max_seqlen_k", key_rows), key_rows)
    sizes = (batch, query_rows, key_rows, query_heads, key_heads, dim, sequences, *longest)
    starts = [0] * packed
    dtype = host.DType.__members__[dtype_name(q.dtype)]
    return host.attention.Layout(dtype, sizes, given["causal"], given["window_size"], starts, starts, [])


def _explain(function: Callable[..., Any], gpu: Gpu | None, *args: Any, **kwargs: Any) -> Explanation:
    given = named_arguments(function, args, kwargs)
    q = given["q"]
    if q.numel() == 0 or given["k"].numel() == 0:
        return Explanation(forward=KernelChoice("none"), backward=KernelChoice("none"))
    if (device := device_info(q, gpu)) is None:
        return Explanation(forward=KernelChoice("cpu"), backward=KernelChoice("cpu"))

    layout = _layout(function.__name__, given)
    plans = host_module().attention.plan(layout, given["deterministic"], None, 0, device)
    return Explanation(
        {
            name: KernelChoice(
                f"{name}_{plan['kernel']}",
                dtype_name(q.dtype),
                plan["tile"],
                plan["blocks"],
                plan["workspace_bytes"],
                section_heads=plan["swizzle_width"] * plan["heads_per_item"],
                splits=plan["splits"],
            )
            for name, plan in zip(("forward", "backward"), plans, strict=True)
        }
    )


EXPLAINERS: dict[str, Callable[..., Explanation]] = {
    function.__name__: partial(_explain, function)
    for function in (
        attention.attention,
        attention.attention_with_lse,
        attention.attention_varlen,
        attention.attention_varlen_with_lse,
    )
}
