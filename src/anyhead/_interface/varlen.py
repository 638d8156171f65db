"""Attention over sequences packed end to end."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.dispatch import execute
from anyhead._interface.operands import KeysOrValues, check_agreement, check_queries, source_of
from anyhead._interface.options import Options, Window, build_call
from anyhead._interface.paged import Paged
from anyhead._spec.call import Call, Packing


@overload
def varlen_attention(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    *, return_lse: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    *, return_lse: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def varlen_attention(  # type: ignore[misc]
    q: Tensor,
    k: KeysOrValues,
    v: KeysOrValues,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_indices: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` for packed sequences, with no host sync. Positions count within each sequence.

    Args:
        q: (tokens, q_heads, head_dim).
        k, v: (tokens, kv_heads, dim); or a cache with a batch axis, usually `Paged`, and `kv_lens`.
        cu_seqlens_q: (batch + 1,) int32, ascending; sequence b owns tokens [b] to [b + 1].
        cu_seqlens_k: likewise for packed K and V; by default `cu_seqlens_q`.
        max_q_len, max_kv_len: the longest lengths. They choose the plan and never change the result.
        kv_indices: (tokens, n), or (batch, longest q_len or 1, n).

    Returns:
        (tokens, q_heads, v_dim), and with `return_lse` (q_heads, tokens). A token of no sequence sees no key.
    """
    options = Options(
        scale, causal, window, q_offset, None, softcap, alibi_slopes, sinks,
        kv_lens, kv_indices, dropout, return_lse,
    )  # fmt: skip
    out, lse = execute(
        packed_call(q, k, v, Packing(cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len), options)
    )
    return out[0] if lse is None else (out[0], lse[0])


def packed_call(q: Tensor, k: KeysOrValues, v: KeysOrValues, given: Packing, options: Options) -> Call:
    check_queries(q, "tokens", "q_heads", "head_dim")
    _check_starts("cu_seqlens_q", given.q_starts, q.device)
    cached = isinstance(k, Paged) or (given.kv_starts is None and len(getattr(k, "shape", ())) == 4)
    axes = ("batch", "kv_len", "kv_heads") if cached else ("tokens", "kv_heads")
    keys, values = source_of("k", k, q.device, *axes, "head_dim"), source_of("v", v, q.device, *axes, "v_dim")
    check_agreement(q, k, v, len(given.q_starts) - 1 if cached else None)

    kv_starts = given.kv_starts
    if cached and kv_starts is not None:
        raise ValueError("cu_seqlens_k is given, but k is Paged; pass the lengths as kv_lens instead")
    if cached and options.kv_lens is None:
        raise ValueError(
            f"kv_lens is None, but k is a cache of shape {tuple(k.shape)}; pass each sequence's length"
        )
    if kv_starts is not None:
        _check_starts("cu_seqlens_k", kv_starts, q.device)
        checks.shape("cu_seqlens_k", kv_starts, "like cu_seqlens_q", tuple(given.q_starts.shape))
    elif not cached:
        if keys.length != len(q):
            raise ValueError(f"cu_seqlens_k is None, but k has {keys.length} tokens and q {len(q)}; pass it")
        kv_starts = given.q_starts
    max_q_len = None if given.max_q_len is None else checks.integer("max_q_len", given.max_q_len, 0)
    max_kv_len = None if given.max_kv_len is None else checks.integer("max_kv_len", given.max_kv_len, 0)
    return build_call(
        q[None], keys, values, options, Packing(given.q_starts, kv_starts, max_q_len, max_kv_len)
    )


def _check_starts(name: str, starts: Tensor, device: torch.device) -> None:
    checks.indices(name, starts, device)
    if starts.ndim != 1 or len(starts) == 0:
        raise ValueError(f"{name} has shape {tuple(starts.shape)}; make it (batch + 1,), starting with 0")
    if starts.device.type == "cpu" and (starts.diff() < 0).any():  # on a GPU this would wait for it
        raise ValueError(f"{name}={starts} falls; pass the running sum of the lengths, starting with 0")
