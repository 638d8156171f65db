"""The calls that PyTorch's fused CPU kernel can take. It is several times as fast as blocks of operations.

It hides a key only by adding -inf, so NaN past `kv_lens` spreads; and a row of scores that are not finite
comes out as zeros. Either shows in its results, and the call then goes block by block after all.
"""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.cpu.block import leaves_visible
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.gradients import Gradients, Upstream

_FORWARD = torch._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_MASK_ELEMENTS = 2**22  # bounds a mask that is made for the kernel
_ROWS_UNDER_A_WINDOW = 512
_FEW_QUERIES = 16
_LARGEST_LSE = 64  # for gradients, whose probabilities take on its rounding error


class Piece(NamedTuple):
    """What one call of the kernel takes."""

    tokens: slice
    keys: slice
    is_causal: bool
    mask: Tensor | None


class Step(NamedTuple):
    """A `run` that was all of a call's work, and would be for any call of those shapes."""

    operands: tuple[Tensor | None, ...]
    is_causal: bool
    scale: float
    out: Tensor


steps: ContextVar[list[Step] | None] = ContextVar("anyhead_cpu_steps", default=None)  # for a replay


def takes(call: Call) -> bool:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    others = (call.sinks, call.kv_indices, call.causal, call.mods, call.dropout, *call.score)
    sources = (k.table, v.table, k.scale, v.scale, k.row_scales, v.row_scales, call.mask_gains)
    return (
        all(x is None for x in others + sources)
        and not (call.batch_invariant or call.return_max_logit or call.max_visible)
        and 1e-20 < call.scale < 1e20
        and not (call.return_lse and q.itemsize < 4)  # its lse has only the precision of its inputs
        and k.dim == v.dim
        and q.dtype == k.data.dtype == v.data.dtype
        and q.stride(3) == k.data.stride(3) == v.data.stride(3) == 1
        and 1 not in q.stride()[:3]  # it lays its result out like q, and takes that axis for the columns
        and (mask is None or _takes_mask(mask, q))
    )


def _takes_mask(mask: Tensor, q: Tensor) -> bool:
    batch, q_len, heads, _ = q.shape
    is_whole = all(size in (1, full) for size, full in zip(mask.shape, (batch, heads, q_len), strict=False))
    return is_whole and mask.itemsize <= max(q.itemsize, 4)


def attend(call: Call, out: Tensor, lse: Tensor | None) -> Tensor | None:
    """Gives `out`, or the whole result in other memory. None if the results cannot be trusted."""
    batch, q_len, heads, _ = call.q.shape
    for tokens, keys, is_causal, mask in _pieces(call):
        if keys.start == keys.stop:
            out[:, tokens] = 0
            call.fill_empty_rows(None if lse is None else lse[..., tokens])
            continue
        (q, k, v), rows = _operands(call, tokens, keys), tokens.stop - tokens.start
        is_alike = not is_causal and (mask is None or mask.shape[1:3] == (1, 1))
        if is_alike and rows <= _FEW_QUERIES:  # a group's heads then read K and V once
            q = q.reshape(batch, call.k.heads, -1, q.shape[3])
        if (results := run(q, k, v, mask, is_causal, call.scale, call.kv_lens is not None)) is None:
            return None
        if lse is not None:
            lse[..., tokens] = results[1].reshape(batch, heads, rows)
        found = results[0].reshape(batch, heads, rows, -1).transpose(1, 2)
        if rows < q_len:
            out[:, tokens] = found
            continue
        if (noted := steps.get()) is not None and len(noted) < 2 and _can_be_replayed(call, keys):
            noted.append(Step((q, k, v, mask), is_causal, call.scale, results[0]))
        return found
    return out


def _can_be_replayed(call: Call, keys: slice) -> bool:
    """A replay reads no lengths, and knows an operand by its tensor's start."""
    return keys.start == 0 and call.kv_lens is None and not isinstance(call.q_offset, Tensor)


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    has_lengths: bool = False,
) -> tuple[Tensor, Tensor] | None:
    """The kernel gives an lse of 0 to a row without a score above -inf. That is right if it sees no key."""
    bias = _additive(mask, q)
    out, lse = _FORWARD(q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale)
    if mask is not None and not _is_finite(out):  # perhaps from values that no query sees
        v = v.where(leaves_visible(mask).any((1, 2))[:, None, :, None], 0)
        out, lse = _FORWARD(q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale)
        if has_lengths and not _is_finite(out):
            return None
    if _is_finite(lse / lse):
        return out, lse
    if mask is None:
        return None
    is_empty = ~leaves_visible(mask).any(3)
    return (
        (out, lse.masked_fill(is_empty, -math.inf)) if _is_finite((lse / lse).where(~is_empty, 1)) else None
    )


def differentiate(call: Call, upstream: Upstream, to: Gradients) -> bool:
    """Adds to the gradients of Q, K and V, which are zeros. They are so again if it cannot be trusted."""
    if upstream.lse_grad is not None or to.mask is not None or call.q.itemsize < 4:
        return False
    lse, of_rows = upstream.lse.nan_to_num(math.nan, math.inf, 0), (upstream.out, upstream.out_grad)
    if not lse.abs().max() < _LARGEST_LSE:
        return False
    for piece in (piece for piece in _pieces(call) if piece.keys.start < piece.keys.stop):
        out, out_grad = (x[:, piece.tokens].contiguous().transpose(1, 2) for x in of_rows)
        gradients = _BACKWARD(
            out_grad, *_operands(call, piece.tokens, piece.keys), out, lse[..., piece.tokens], 0.0,
            piece.is_causal, attn_mask=_additive(piece.mask, call.q), scale=call.scale,
        )  # fmt: skip
        for sums, part, found in zip(to[:3], (piece.tokens, piece.keys, piece.keys), gradients, strict=True):
            sums[:, part] += found.transpose(1, 2)
    if all(map(_is_finite, to[:3])):
        return True
    for sums in to[:3]:
        sums.zero_()
    return False


def _is_finite(x: Tensor) -> bool:
    """A sum reads it soonest. One that overflows only costs time."""
    return math.isfinite(x.sum() if x.itemsize > 2 else x.sum(dtype=torch.float32))


def _operands(call: Call, tokens: slice, keys: slice) -> tuple[Tensor, ...]:
    pairs = (call.q, tokens), (call.k.data, keys), (call.v.data, keys)
    return tuple(
        (x if part.stop - part.start == x.shape[1] else x[:, part]).transpose(1, 2) for x, part in pairs
    )


def _pieces(call: Call) -> Iterator[Piece]:
    """All the queries at once, unless that would take a large mask."""
    (batch, q_len), mask = call.q.shape[:2], call.mask
    lengths = [call.k.length] if call.kv_lens is None else call.kv_lens.tolist()
    if isinstance(call.q_offset, Tensor):
        offsets = call.q_offset.tolist()
    else:
        offsets = [length - q_len for length in lengths] if call.q_offset is None else [call.q_offset]
    start, end = max(min(offsets) - call.left, 0), min(max(offsets) + q_len + call.right, max(lengths))
    is_causal = call.right == 0 and {*offsets} == {0} and mask is None and min(lengths) >= end
    hides_later = min(offsets) + call.right < end - 1
    by_position = max(offsets) + q_len - 1 - call.left > start or (hides_later and not is_causal)
    by_length, rows = min(lengths) < end, q_len
    if by_position or (mask is not None and mask.shape[2] > 1 and (by_length or mask.dtype != call.q.dtype)):
        planes = batch if len(lengths) + len(offsets) > 2 else 1 if mask is None else len(mask)
        planes *= 1 if mask is None else mask.shape[1]
        rows = max(_MASK_ELEMENTS // (planes * max(end - start, 1)), 64)
        rows = cdiv(q_len, cdiv(q_len, min(rows, _ROWS_UNDER_A_WINDOW) if by_position else rows))
    for first in range(0, q_len, rows):
        tokens = slice(first, min(first + rows, q_len))
        low, high = (
            max(min(offsets) + first - call.left, 0),
            min(max(offsets) + tokens.stop + call.right, end),
        )
        keys, visible = slice(low, max(low, high)), None
        if by_position or by_length:
            key = torch.arange(keys.start, keys.stop)
            visible = key < torch.tensor(lengths).view(-1, 1, 1, 1)
        if by_position and visible is not None:
            position = torch.tensor(offsets).view(-1, 1, 1, 1) + torch.arange(first, tokens.stop)[:, None]
            visible = visible & (key >= position - call.left) & (key <= position + call.right)
        yield Piece(tokens, keys, hides_later and not by_position, _mask_of(call, tokens, keys, visible))


def _mask_of(call: Call, tokens: slice, keys: slice, visible: Tensor | None) -> Tensor | None:
    if call.mask is None:
        return visible
    mask = call.mask[:, :, tokens if call.mask.shape[2] > 1 else slice(1)]
    mask = mask[..., keys] if mask.shape[3] > 1 else mask.expand(-1, -1, -1, keys.stop - keys.start)
    if visible is None:
        return mask
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def _additive(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None or mask.dtype == q.dtype:
        return mask
    if mask.dtype == torch.bool:
        return torch.where(mask, q.new_zeros(()), -math.inf)
    return mask.to(torch.promote_types(q.dtype, torch.float32))
