"""Where the rows of K and V lie: in a tensor or in pages, and in order or as a list selects them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Strided, Value, null, strided
from anyhead._kernels.common.arithmetic import flag, given
from anyhead._runtime.compiler import Stride
from anyhead._spec.call import Source


class Pages(NamedTuple):
    table: Value
    batch_stride: Value
    count: Value
    size: Value


class Scales(NamedTuple):
    data: Value
    head_stride: Value  # 0 if the heads share one


class Cache(NamedTuple):
    """K or V."""

    rows: Strided
    pages: Pages | None
    scales: Scales
    row_scales: Strided | None


class Selection(NamedTuple):
    """Lists of key positions, one for each query or for each sequence."""

    indices: Value
    counts: Value  # if given, each list's true length. A list that overflowed stands for all the keys
    capacity: Value
    batches: Value  # the batch picks a list modulo this
    lists: Value  # of one sequence
    batch_stride: Value  # these three count lists
    packed_stride: Value
    token_stride: Value


class KeyList(NamedTuple):
    indices: Value
    length: Value
    overflowed: Value


def scales_of(source: Source) -> Scales:
    if source.scale is None:
        return Scales(null(torch.float32, source.data.device), 0)
    return Scales(source.scale, source.scale.stride(0))


def cache_of(source: Source, use_alignment: bool) -> Cache:
    data, pages = source.data, None
    if source.table is not None:
        table = source.table if source.table.stride(1) == 1 else source.table.contiguous()
        pages = Pages(table, Stride(table.stride(0)), data.shape[0], data.shape[1])
    row_scales = None if source.row_scales is None else strided(source.row_scales[..., None], False)
    return Cache(strided(data, use_alignment), pages, scales_of(source), row_scales)


@triton.jit
def scale_of(scales, kv_head):
    return tl.load(scales.data + kv_head * scales.head_stride, given(scales.data), other=1.0)


@triton.jit
def find_key_list(selection, seq, token):
    place = token * selection.token_stride
    exists = (place < selection.lists) & (token < seq.q_len)
    place += seq.index % selection.batches * selection.batch_stride + seq.q_start * selection.packed_stride
    count = tl.load(selection.counts + place, exists & given(selection.counts), other=0)
    count = tl.where(given(selection.counts), count, selection.capacity)
    overflowed = flag(count > selection.capacity)
    length = tl.where(exists, tl.where(overflowed, seq.kv_len, count), 0)
    return KeyList(selection.indices + place.to(tl.int64) * selection.capacity, length, overflowed)


@triton.jit
def listed_keys(key_list, place, window_start, window_end):
    """The positions at these places in the list, and which of them lie in the window."""
    listed = place < key_list.length
    key = tl.load(key_list.indices + place, listed & ~key_list.overflowed, other=0)
    key = tl.where(key_list.overflowed, place, key)
    return key, listed & (key >= window_start) & (key < window_end)


@triton.jit
def key_rows(cache, seq, kv_head, origin, step, key_ok, narrow: tl.constexpr):
    """Pointers to the rows of the keys `origin + step`, and which of them exist.

    `narrow` promises that the rows' distance from that of `origin` fits 32 bits.
    """
    rows = cache.rows
    base = rows.data + kv_head * rows.head_stride
    if cache.pages is None:
        base += seq.index * rows.batch_stride + (seq.kv_start + origin).to(tl.int64) * rows.token_stride
        if narrow:
            return base + step * rows.token_stride.to(tl.int32), key_ok
        else:
            return base + step.to(tl.int64) * rows.token_stride, key_ok
    else:
        pages, key = cache.pages, origin + step
        entry = (key.to(tl.uint32) // pages.size.to(tl.uint32)).to(tl.int32)
        page = tl.load(pages.table + seq.index * pages.batch_stride + entry, key_ok, other=-1)
        within = key - entry * pages.size
        place = page.to(tl.int64) * rows.batch_stride + within.to(tl.int64) * rows.token_stride
        return base + place, (page >= 0) & (page < pages.count)


@triton.jit
def row_scales_of(cache, seq, kv_head, origin, step, stored):
    """Of the keys that `key_rows` found. The others get 0, since a stale scale may be NaN."""
    scales = Cache(cache.row_scales, cache.pages, cache.scales, None)
    return tl.load(key_rows(scales, seq, kv_head, origin, step, stored, False)[0], stored, other=0.0)
