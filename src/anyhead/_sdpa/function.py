"""PyTorch's signature and semantics."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.entry import attend, autocast
from anyhead._interface.library import is_traced
from anyhead._interface.options import Options
from anyhead._interface.renaming import with_names
from anyhead._interface.repeats import replayed
from anyhead._sdpa.nested import attend_nested

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "dropout": "dropout_p"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Tensors are (..., heads, length, dim), and their leading axes broadcast. `is_causal` puts the first
    query on the first key. The result's axes lie in memory as PyTorch's would.
    """
    if type(dropout_p) is not float or isinstance(scale, Tensor):
        checks.no_gradient(dropout_p=dropout_p)
        dropout_p, scale = _number(dropout_p), _scale(scale)
    return replayed(_translate, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _number(value: Any) -> Any:
    is_scalar = isinstance(value, bool) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_scalar else value


def _scale(scale: Any) -> Any:
    """A tensor stays one unless it is a constant that the host has at hand."""
    if not isinstance(scale, Tensor):
        return _number(scale)
    if scale.is_cpu and not (scale.requires_grad or is_traced(scale)):
        return _number(scale)
    return scale if scale.is_floating_point() else scale.float()


def _translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    offset: int | None = 0
    if attn_mask is not None and _is_causal_bias(attn_mask):
        offset = _offset_of(attn_mask, is_causal, query, key)
        attn_mask, is_causal = None, True
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    is_causal, enable_gqa = checks.flag("is_causal", is_causal), checks.flag("enable_gqa", enable_gqa)
    options = Options(scale, is_causal, None, offset if is_causal else None, attn_mask, dropout=dropout_p)
    _check(query, key, value, attn_mask)
    run = attend_nested if query.is_nested else _attend_broadcast
    return with_names(_NAMES, run, query, key, value, options, enable_gqa)


def _attend_like_query(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Callers view the result as they would PyTorch's, whose axes lie in the order of the query's."""
    batch, head, token = (q.stride(axis) if q.shape[axis] > 1 else 0 for axis in range(3))
    if batch != 0 and (batch < head or batch < token) and v.shape[3] == q.shape[3]:
        return torch.empty_like(q).copy_(_attend(q, k, v, options))
    return _attend(q, k, v, options) if 0 < head < token else _attend_contiguous(q, k, v, options)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)[0].transpose(1, 2)


def _attend_contiguous(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """The kernels write the heads innermost. Where each head can pass as a sequence, that saves a copy."""
    (batch, heads, _, _), mask = q.shape, options.mask
    folds = batch == 1 or (mask is None and all(x.stride(0) == heads * x.stride(1) for x in (q, k, v)))
    # On a CPU the count of heads bears on the bits, so it must not follow the batch.
    if not folds or heads != k.shape[1] or q.is_cpu:
        return _attend(q, k, v, options).contiguous()
    return _attend_folded(q, k, v, options)


def _attend_folded(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    (batch, heads, q_len, _), mask = q.shape, options.mask
    q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    out = _attend(q, k, v, options if mask is None else options._replace(mask=mask.transpose(0, 1)))
    return out.view(batch, heads, q_len, v.shape[3])


def _attend_broadcast(
    query: Tensor, key: Tensor, value: Tensor, options: Options, enable_gqa: bool
) -> Tensor:
    axes = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (x[(None,) * (max(axes, 4) - x.ndim)] for x in (query, key, value))
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    batch = [_broadcast(*sizes) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    if any(size == -1 for size in batch):
        raise ValueError(
            f"query has shape {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}; "
            "make their batch axes equal, or 1"
        )

    def in_four_axes(x: Tensor) -> Tensor:
        return x.expand(*batch, -1, -1, -1).flatten(0, -4)

    shape = (*batch, heads, q.shape[-2], v.shape[-1])
    mask = options.mask
    if mask is not None:
        _check_mask(mask, (*shape[:-1], k.shape[-2])[-axes:])
        mask = mask[(None,) * (q.ndim - mask.ndim)]
        mask = mask if q.ndim == 4 else in_four_axes(mask)  # expanded, its gradient would be too
    if q.shape[-1] == 0:  # all the scores are 0
        q, k = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k))
    if 0 in (heads, kv_heads, v.shape[-1]):
        nothing = sum(x.flatten()[:0].sum() for x in (q, k, v))  # which autograd can follow
        return query.new_zeros(shape[-axes:]) + nothing
    q, k, v = (in_four_axes(_with_heads(x, count)) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    run = _attend_like_query if axes == 4 else _attend_contiguous
    if axes == 3 and heads == kv_heads:  # the first axis is as likely a batch
        run = _attend_folded
    return run(q, k, v, options._replace(mask=mask)).view(shape[-axes:])


def _head_counts(q: int, k: int, v: int, enable_gqa: bool) -> tuple[int, int]:
    """The heads of the result, and those that K and V are both given."""
    if enable_gqa and k and v and q % k == q % v == 0:
        return q, k if k == v else math.lcm(k, v)
    if (heads := _broadcast(q, k, v)) == -1:
        fix = "make query's a multiple of both" if enable_gqa else "make them equal, or pass enable_gqa=True"
        raise ValueError(f"query has {q} heads, key {k} and value {v}; {fix}")
    return heads, k if k != 1 else v


def _broadcast(q: int, k: int, v: int) -> int:
    """-1 if they do not."""
    size = q if q != 1 else k if k != 1 else v
    return size if (k == size or k == 1) and (v == size or v == 1) else -1


def _with_heads(x: Tensor, count: int) -> Tensor:
    """A copy only where several heads must each be repeated."""
    if x.shape[-3] == count:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], count // x.shape[-3], -1, -1).flatten(-4, -3)


def _check(query: Any, key: Any, value: Any, mask: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a torch.Tensor")
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; give it at least 2 axes: (length, dim)")
        if x.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {x.dtype} and query {query.dtype}; convert them to one dtype")
        if x.layout != query.layout or (x.is_nested and x.layout != torch.jagged):
            kind = f"{'a nested' if x.is_nested else 'a'} tensor of layout {x.layout}"
            raise TypeError(f"{name} is {kind}; make all three dense, or all three torch.jagged")
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; pass a torch.Tensor")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head size {key.shape[-1]} and query {query.shape[-1]}; make them equal")
    if not key.is_nested and key.shape[-2] != value.shape[-2]:
        raise ValueError(f"key has length {key.shape[-2]} and value {value.shape[-2]}; make them equal")


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    if not checks.broadcasts(mask, scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; broadcast it to the scores' {scores}")


def _is_causal_bias(mask: Any) -> bool:
    # Its module is slow to import, and whoever holds one has done so.
    return type(mask) is not Tensor and isinstance(
        mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())
    )


def _offset_of(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> int | None:
    if is_causal:
        raise ValueError("is_causal=True, but attn_mask is a CausalBias, which is causal already; pass False")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"make it for {query.shape[-2]} and {key.shape[-2]}"
        )
    return None
