"""Attention over a batch of sequences, and over sequences packed end to end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.dispatch.replay import replaying
from anyhead._api.entry import attend_into
from anyhead._api.quantized import Quantized
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.call import Packing
from anyhead._spec.options import Options, Window
from anyhead._spec.score_options import ScoreOptions

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Queries = Tensor | Quantized


@overload
def attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, *, return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, *, return_max_logit: Literal[True], **options: Any
) -> tuple[Tensor, ...]: ...
@overload
def attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@fx_leaf  # type: ignore[misc]
@replaying
def attention(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    *,
    scale: float | Tensor | None = None,
    causal: bool | Tensor = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    mask: "Tensor | BlockMask | None" = None,
    score_mod: Callable[..., Any] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_indices: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out: Tensor | None = None,
    precision: Literal["8bit"] | None = None,
) -> Any:
    """softmax(scale · Q·Kᵀ) · V, fused, at any head size from 1 to 1024.

    Args:
        q: (batch, q_len, q_heads, head_dim). Its dtype is the precision of the products. In fp8 or as a
            `Quantized`, it counts as having the dtype of `out`, and by default bf16.
        k: (batch, kv_len, kv_heads, head_dim); `q_heads` is any multiple of `kv_heads`.
        v: (batch, kv_len, kv_heads, v_dim). If it is `k[..., :v_dim]`, the data is read once.
        scale: by default `head_dim ** -0.5`. A tensor of one element gets its gradient.
        causal: a query sees the keys up to its position. A (batch,) bool tensor says so for each sequence.
        window: a query sees (left, right) keys either side of its position; None is unbounded.
        q_offset: the first query's position among the keys, an int or (batch,) int32.
            By default the last query is on the last key.
        mask: bool (True attends) or additive; broadcasts to (batch, q_heads, q_len, kv_len).
            Or FlexAttention's `BlockMask`, whose rows are positions.
        score_mod: a function of (score, batch, head, position, key), as for FlexAttention. It comes after
            the softcap, and before ALiBi and the mask.
        softcap: scores become `softcap * tanh(scores / softcap)`, before any mask or bias.
        alibi_slopes: (q_heads,) or (batch, q_heads); subtracts slope × distance.
        sinks: (q_heads,); one more logit, whose value is zero.
        kv_lens: (batch,) int32; the keys in use in each sequence.
        kv_indices: (batch, q_len or 1, n) int32; the only keys that each query sees. -1 is padding.
        dropout: the share of the probabilities to drop, by PyTorch's generator. `lse` is that of them all.
        return_lse: also return each row's log-sum-exp, (batch, q_heads, q_len) in fp32.
        return_max_logit: also return, last, each head's largest logit: (q_heads,) in fp32, with no gradient.
        out: where to write the result, at any strides. It must share no memory with an input.
        precision: "8bit" multiplies in 8 bits where the GPU can, with about 4% of error and no gradients.

    Returns:
        (batch, q_len, q_heads, v_dim) in `q`'s dtype. A row that sees no key is 0, and its lse -inf.
    """
    options = Options(
        scale, causal, window, q_offset, mask, sinks, kv_lens, kv_indices, dropout, return_lse,
        ScoreOptions(softcap, alibi_slopes), return_max_logit=return_max_logit, score_mod=score_mod,
        precision=precision,
    )  # fmt: skip
    return attend_into(out, q, k, v, options)


@overload
def varlen_attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    *, return_lse: Literal[False] = False, return_max_logit: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    *, return_max_logit: Literal[True], **options: Any,
) -> tuple[Tensor, ...]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Queries, k: KeysOrValues, v: KeysOrValues, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None,
    *, return_lse: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@fx_leaf  # type: ignore[misc]
@replaying
def varlen_attention(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    scale: float | Tensor | None = None,
    causal: bool | Tensor = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    mask: "Tensor | BlockMask | None" = None,
    score_mod: Callable[..., Any] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_indices: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out: Tensor | None = None,
    precision: Literal["8bit"] | None = None,
) -> Any:
    """`attention` for packed sequences, with no host sync. Positions count within each sequence.

    Args:
        q: (tokens, q_heads, head_dim).
        k, v: (tokens, kv_heads, dim); or a cache with a batch axis, usually `Paged`, and `kv_lens`.
        cu_seqlens_q: (batch + 1,) int32, ascending; sequence b owns tokens [b] to [b + 1].
        cu_seqlens_k: likewise for packed K and V; by default `cu_seqlens_q`.
        max_q_len, max_kv_len: the longest lengths. They choose the plan and never change the result.
        mask: broadcasts to (q_heads, tokens, longest kv_len); or with four axes, to
            (batch, q_heads, longest q_len, longest kv_len). Column j is key j of the row's own sequence.
        kv_indices: (tokens, n), or (batch, longest q_len or 1, n).

    Returns:
        (tokens, q_heads, v_dim), and with `return_lse` (q_heads, tokens). A token of no sequence sees no key.
    """
    options = Options(
        scale, causal, window, q_offset, mask, sinks, kv_lens, kv_indices, dropout, return_lse,
        ScoreOptions(softcap, alibi_slopes), Packing(cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len),
        return_max_logit=return_max_logit, score_mod=score_mod, precision=precision,
    )  # fmt: skip
    return attend_into(out, q, k, v, options)
