"""Any number of leading axes, which broadcast, as the kernels' one batch axis."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from anyhead._adapters.sdpa.layout import attend_contiguous, attend_folded, attend_like_query
from anyhead._api import checks
from anyhead._api.checks.options import without_repeats
from anyhead._api.dispatch.modes import current_mode
from anyhead._spec.options import Options

_SMALL_COPY = 2**18  # bytes that take less time than one more call


def result_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[int, ...]:
    """Raises if they do not broadcast."""
    axes = max(query.ndim, key.ndim, value.ndim)
    q, k, v = ((1,) * (max(axes, 3) - x.ndim) + tuple(x.shape) for x in (query, key, value))
    heads, _ = _head_counts(q[-3], k[-3], v[-3], enable_gqa)
    batch = [_broadcast(*sizes) for sizes in zip(q[:-3], k[:-3], v[:-3], strict=True)]
    if any(size == -1 for size in batch):
        raise ValueError(
            f"query has shape {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}; "
            "make their batch axes equal, or 1"
        )
    scores = (*batch, heads, q[-2], k[-2])[-axes:]
    if mask is not None and not checks.broadcasts(mask, scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; broadcast it to the scores' {scores}")
    return (*scores[:-1], v[-1])


def attend_broadcast(query: Tensor, key: Tensor, value: Tensor, options: Options, enable_gqa: bool) -> Tensor:
    shape, mask = result_shape(query, key, value, options.mask, enable_gqa), options.mask
    axes = len(shape)
    q, k, v = (x[(None,) * (max(axes, 4) - x.ndim)] for x in (query, key, value))
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    if mask is not None:
        options = options._replace(mask=mask[(None,) * (q.ndim - mask.ndim)])
    if q.shape[-1] == 0:  # all the scores are 0
        q, k = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k))
    if 0 in (heads, kv_heads, v.shape[-1]):
        nothing = sum(x.flatten()[:0].sum() for x in (q, k, v))  # which autograd can follow
        return query.new_zeros(shape) + nothing
    q, k, v = (_with_heads(x, count) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    if axes > 4:
        return _attend_many_axes(q, k, v, options, shape[:-3])
    q, k, v = (x.expand(shape[0] if axes == 4 else 1, -1, -1, -1) for x in (q, k, v))
    run = attend_like_query if axes == 4 else attend_contiguous
    if axes == 3 and heads == kv_heads:  # the first axis is as likely a batch
        run = attend_folded
    return run(q, k, v, options).view(shape)


def _attend_many_axes(q: Tensor, k: Tensor, v: Tensor, options: Options, batch: tuple[int, ...]) -> Tensor:
    """Merging the batch axes would repeat a tensor that has some of them and lacks others."""
    given = [x for x in (q, k, v, options.mask) if x is not None]
    whole = [x.expand(*batch, -1, -1, -1) for x in given]
    if (axis := _axis_for_heads(k, v, options.mask, batch)) is not None:
        return _attend_as_heads(whole[0], k, v, options, axis)
    if not torch.compiler.is_compiling() and _is_costly_to_merge(whole):  # a loop would fix a dynamic size
        _, axis = min((size, axis) for axis, size in enumerate(batch) if size > 1)
        return _attend_in_turns(given, options, batch, axis)
    q, k, v, *masks = (x.flatten(0, -4) for x in whole)
    if masks and all(size == 1 for size in given[3].shape[:-3]):  # expanded, its gradient would be too
        masks = [given[3].flatten(0, -4)]
    out = attend_contiguous(q, k, v, options._replace(mask=masks[0]) if masks else options)
    return out.view(*batch, *out.shape[1:])


def _axis_for_heads(k: Tensor, v: Tensor, mask: Tensor | None, batch: tuple[int, ...]) -> int | None:
    """A batch axis along which only the queries differ, where K or V has another."""
    if all(size == 1 for x in (k, v) for size in x.shape[:-3]):
        return None
    if current_mode().batch_invariant or (mask is not None and mask.shape[-3] != 1):
        return None  # the count of heads must stay
    others = [x for x in (k, v, mask) if x is not None]
    shared = [axis for axis, size in enumerate(batch) if size > 1 and all(x.shape[axis] == 1 for x in others)]
    return shared[0] if shared else None


def _attend_as_heads(q: Tensor, k: Tensor, v: Tensor, options: Options, axis: int) -> Tensor:
    """The axis joins each group of query heads. Q is copied, and K and V are read once."""
    batch = (*q.shape[:axis], *q.shape[axis + 1 : -3])
    if options.mask is not None:
        options = options._replace(mask=options.mask.squeeze(axis))
    out = _attend_many_axes(
        q.movedim(axis, -3).flatten(-4, -3), k.squeeze(axis), v.squeeze(axis), options, batch
    )
    return out.unflatten(-3, (q.shape[-3], q.shape[axis])).movedim(-3, axis).contiguous()


def _is_costly_to_merge(whole: list[Tensor]) -> bool:
    """Whether the copies would be more than half of what the tensors hold."""
    copied = sum(x.numel() * x.itemsize for x in whole if not _merges_in_place(x))
    held = sum(without_repeats(x, x.ndim).numel() * x.itemsize for x in whole)
    return held < sum(x.numel() * x.itemsize for x in whole) and copied > max(held // 2, _SMALL_COPY)


def _merges_in_place(x: Tensor) -> bool:
    steps = [(size, stride) for size, stride in zip(x.shape[:-3], x.stride(), strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in pairwise(steps))


def _attend_in_turns(given: list[Tensor], options: Options, batch: tuple[int, ...], axis: int) -> Tensor:
    """One call for each entry of the axis."""
    entries = [x.unbind(axis) * (batch[axis] if x.shape[axis] == 1 else 1) for x in given]
    rest = (*batch[:axis], *batch[axis + 1 :])
    parts = [
        _attend_many_axes(q, k, v, options._replace(mask=masks[0]) if masks else options, rest)
        for q, k, v, *masks in zip(*entries, strict=True)
    ]
    return torch.stack(parts, axis)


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
