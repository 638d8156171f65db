"""Attention over sequences packed end to end."""

from typing import Any, Literal, overload

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import Options, Window
from anyhead._api.entry import attend
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.call import Packing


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
@fx_leaf  # type: ignore[misc]
def varlen_attention(
    q: Tensor,
    k: KeysOrValues,
    v: KeysOrValues,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    scale: float | Tensor | None = None,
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
    out, lse = attend(q, k, v, options, Packing(cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len))
    return out[0] if lse is None else (out[0], lse[0])
