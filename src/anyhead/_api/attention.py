"""Attention over a batch of sequences of one length."""

from typing import Any, Literal, overload

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import Options, Window
from anyhead._api.entry import attend
from anyhead._api.torch_ops.symbolic import fx_leaf


@overload
def attention(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@fx_leaf  # type: ignore[misc]
def attention(
    q: Tensor,
    k: KeysOrValues,
    v: KeysOrValues,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_indices: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale · Q·Kᵀ) · V, fused, at any head size from 1 to 1024.

    Args:
        q: (batch, q_len, q_heads, head_dim). Its dtype is the precision of the products.
        k: (batch, kv_len, kv_heads, head_dim); `q_heads` is any multiple of `kv_heads`.
        v: (batch, kv_len, kv_heads, v_dim). If it is `k[..., :v_dim]`, the data is read once.
        scale: by default `head_dim ** -0.5`. A tensor of one element gets its gradient.
        causal: a query sees the keys up to its position.
        window: a query sees (left, right) keys either side of its position; None is unbounded.
        q_offset: the first query's position among the keys, an int or (batch,) int32.
            By default the last query is on the last key.
        mask: bool (True attends) or additive; broadcasts to (batch, q_heads, q_len, kv_len).
        softcap: scores become `softcap * tanh(scores / softcap)`, before any mask or bias.
        alibi_slopes: (q_heads,) or (batch, q_heads); subtracts slope × distance.
        sinks: (q_heads,); one more logit, whose value is zero.
        kv_lens: (batch,) int32; the keys in use in each sequence.
        kv_indices: (batch, q_len or 1, n) int32; the only keys that each query sees. -1 is padding.
        dropout: the share of the weights to drop, by PyTorch's generator. `lse` is that of them all.
        return_lse: also return each row's log-sum-exp, (batch, q_heads, q_len) in fp32.

    Returns:
        (batch, q_len, q_heads, v_dim) in `q`'s dtype. A row that sees no key is 0, and its lse -inf.
    """
    options = Options(
        scale, causal, window, q_offset, mask, softcap, alibi_slopes, sinks,
        kv_lens, kv_indices, dropout, return_lse,
    )  # fmt: skip
    out, lse = attend(q, k, v, options)
    return out if lse is None else (out, lse)
