"""The way in for `attention` and `varlen_attention`: autocast, then the torch op or a direct call."""

from typing import Any

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.dispatch import execute
from anyhead._interface.layouts import dense_call, packed_call
from anyhead._interface.library import is_traced, torch_op
from anyhead._interface.op_arguments import PAIR_SCHEMA, PairParts
from anyhead._interface.operands import KeysOrValues
from anyhead._interface.options import Options, sum_dtype, window_sides
from anyhead._interface.repeats import replayed
from anyhead._spec.call import Packing

_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attend(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, packing: Packing | None = None
) -> tuple[Tensor, Tensor | None]:
    """Packed results have a batch axis of 1."""
    q, k, v = autocast(q, k, v)
    if is_traced(q):
        return _through_op(q, k, v, options, packing)
    return replayed(_direct, q, k, v, options, packing)


def autocast(*values: Any) -> tuple[Any, ...]:
    """Plain tensors get the dtype that autocast gives the arguments of PyTorch's attention."""
    if not torch._C._is_any_autocast_enabled():
        return values
    return tuple(x.to(torch.get_autocast_dtype(x.device.type)) if _is_autocast(x) else x for x in values)


def _is_autocast(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in _CAST
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def _direct(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, packing: Packing | None
) -> tuple[Tensor, Tensor | None]:
    return execute(
        dense_call(q, k, v, options) if packing is None else packed_call(q, k, v, options, packing)
    )


def _through_op(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, packing: Packing | None
) -> tuple[Tensor, Tensor | None]:
    checks.no_gradient(
        q=q, k=k, v=v, mask=options.mask, alibi_slopes=options.alibi_slopes, sinks=options.sinks
    )
    scale, causal, window, offset, mask, softcap, slopes, sinks, kv_lens, kv_indices, dropout, return_lse = (
        options
    )
    offsets = (None, offset) if isinstance(offset, Tensor) else (offset, None)
    out, lse = _op(
        q, *PairParts.of(k, v), *((None,) * 4 if packing is None else packing), return_lse, scale, causal,
        *window_sides(window), *offsets, mask, softcap, slopes, sinks, kv_lens, kv_indices, dropout,
    )  # fmt: skip
    return out, lse if return_lse else None


def _run_op(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pair, rest = PairParts.leading(arguments)
    packing = None if rest[0] is None else Packing(*rest[:4])
    return_lse, scale, causal, left, right, offset, offsets, *others = rest[4:]
    options = Options(scale, causal, (left, right), offset if offsets is None else offsets, *others)
    out, lse = replayed(_direct, q, *pair.joined(), options._replace(return_lse=return_lse), packing)
    return out, q.new_empty(0) if lse is None else lse


def _result_shapes(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pair, (q_starts, _, _, _, return_lse, *_) = PairParts.leading(arguments)
    checks.axes(
        "q", q.shape, *(("batch", "q_len") if q_starts is None else ("tokens",)), "q_heads", "head_dim"
    )
    batch, q_len, heads, _ = q.shape if q_starts is None else (1, *q.shape)
    lse = q.new_empty((batch, heads, q_len), dtype=sum_dtype(q)) if return_lse else q.new_empty(0)
    return q.new_empty((batch, q_len, heads, pair.v_dim)), lse


_op = torch_op(
    f"attention(Tensor q, {PAIR_SCHEMA}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_q_len, "
    "SymInt? max_kv_len, bool return_lse, float? scale, bool causal, SymInt? left, SymInt? right, "
    "SymInt? q_offset, Tensor? q_offsets, Tensor? mask, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? kv_lens, Tensor? kv_indices, float dropout) -> (Tensor, Tensor)",
    _run_op,
    _result_shapes,
)
