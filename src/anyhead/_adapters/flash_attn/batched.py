"""Sequences of one length."""

from typing import Any

from torch import Tensor

from anyhead._adapters.flash_attn.conventions import (
    NAMES,
    WindowSize,
    score_options,
    training_options,
    unpacked,
    with_probabilities,
)
from anyhead._api.attention import attention
from anyhead._api.renaming import with_names
from anyhead._api.torch_ops.symbolic import fx_leaf


@fx_leaf
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Tensors are (batch, seq, heads, dim). With `return_attn_probs`, gives (out, lse, an empty tensor)."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    return with_probabilities(with_names(NAMES, attention, q, k, v, **options))


@fx_leaf
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (batch, seq, 2, heads, dim)."""
    k, v = unpacked("kv", kv, 2, "batch", "seq")
    return flash_attn_func(
        q, k, v, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@fx_leaf
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, seq, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, 3, "batch", "seq")
    return flash_attn_func(
        q, k, v, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
