"""Packed sequences."""

from typing import Any

from torch import Tensor

from anyhead._adapters.flash_attn.conventions import (
    NAMES,
    WindowSize,
    in_pages,
    score_options,
    training_options,
    unpacked,
    varlen_options,
    with_probabilities,
)
from anyhead._api import checks
from anyhead._api.attention import varlen_attention
from anyhead._api.renaming import with_names
from anyhead._api.torch_ops.symbolic import fx_leaf

_PAGED_NAMES = NAMES | {"kv_lens": "cu_seqlens_k"}


@fx_leaf
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Tensors are (tokens, heads, dim). With `block_table`, `k` and `v` are (pages, tokens, heads, dim)."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    options |= varlen_options(max_seqlen_q, max_seqlen_k)
    if block_table is None:
        result = with_names(NAMES, varlen_attention, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
        return with_probabilities(result)
    keys, values = in_pages("k", k, block_table), in_pages("v", v, block_table)
    checks.indices("cu_seqlens_k", cu_seqlens_k, block_table.device)
    checks.shape("cu_seqlens_k", cu_seqlens_k, "(batch + 1,)", (block_table.shape[0] + 1,))
    options["kv_lens"] = cu_seqlens_k.diff()
    result = with_names(_PAGED_NAMES, varlen_attention, q, keys, values, cu_seqlens_q, **options)
    return with_probabilities(result)


@fx_leaf
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (tokens, 2, heads, dim)."""
    k, v = unpacked("kv", kv, 2, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@fx_leaf
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (tokens, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, 3, "tokens")
    return with_names(
        {"cu_seqlens_q": "cu_seqlens", "max_seqlen_q": "max_seqlen"}, flash_attn_varlen_func,
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
