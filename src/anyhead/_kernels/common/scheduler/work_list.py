"""A list of work items that the device makes from the true lengths. An item is a tile, or a split of one.

The host cannot plan a serving batch: it mixes prompts with sequences that decode, and under a CUDA graph its
lengths change. `small/list_work.py` fills the list, and says how it splits and orders the items.

The items form two queues: first those that are bound by arithmetic, and then those that are bound by memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.scheduler.tiles import TileGrid, tile_coords
from anyhead._kernels.common.sequences import Sequence

# The header. Each queue has its end, and the next item that no CTA has drawn.
COMPUTE_END, ITEMS, COMPUTE_NEXT, MEMORY_NEXT, COMPUTE_CTAS, ROW_GROUPS = map(tl.constexpr, range(6))
HEADER = tl.constexpr(8)
FIELDS = tl.constexpr(12)  # of an entry
BUCKETS = tl.constexpr(4)  # each queue's long items, and then its short ones
GROUP_ROWS = tl.constexpr(4)  # that one program combines at a time


class WorkList(NamedTuple):
    header: Value
    entries: Value  # one for each sequence
    item_ends: Value  # (buckets, sequences): after each one's items, which are all in one bucket
    group_ends: Value  # after each sequence's groups of rows to combine
    count: Value
    heads: Value  # that have tiles of their own


class Entry(NamedTuple):
    seq: Value
    first_item: Value
    tiles: Value  # of one head
    splits: Value
    first_place: Value  # of its partial results
    first_segment: Value  # under `batch_invariant`, each split is one segment of the keys
    section: Value  # as in a TileGrid


class ListedItem(NamedTuple):
    seq: Value
    head: Value
    tile: Value  # negative if there is none
    split: Value
    splits: Value
    first_place: Value
    segment: Value


class QueueCursor(NamedTuple):
    index: Value
    queue: Value  # 0 or 1
    queues_left: Value


@triton.jit
def _fresh(pointer, mask=None, other=None):
    """Past the L1 cache, which may hold an earlier call's list."""
    return tl.load(pointer, mask, other, cache_modifier=".cg")


@triton.jit
def _owner(ends, count, number, lane):
    """The first of the ascending ends that lies past `number`. Each round narrows the range 128 times."""
    low, size = number * 0, count
    while size > 1:
        size, passed = (size + 127) >> 7, lane * 0
        for i in tl.static_range(4):
            probe = low + (32 * i + lane + 1) * size - 1
            passed += ((probe < count) & (_fresh(ends + probe, probe < count, 0) <= number)).to(tl.int32)
        low += size * tl.sum(passed, 0)
    return tl.minimum(low, count - 1)


@triton.jit
def _entry_at(work, position):
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (_fresh(work.entries + position * FIELDS + i),)
    return Entry(Sequence(*fields[:6]), *fields[6:])


@triton.jit
def store_entries(work, position, entry, ok):
    fields = entry.seq[:] + entry[1:]
    for i in tl.static_range(FIELDS):
        tl.store(work.entries + position * FIELDS + i, fields[i], ok)


@triton.jit
def item_count(work):
    return _fresh(work.header + ITEMS)


@triton.jit
def listed_item(work, index, lane):
    """A sequence's last tiles come first, and its heads side by side. `lane` is a range of 32."""
    entry = _entry_at(work, divided(_owner(work.item_ends, BUCKETS * work.count, index, lane), work.count)[1])
    grid = TileGrid(tl.maximum(entry.tiles * entry.splits, 1), None, work.heads, 1, entry.section)
    _, head, _, number = tile_coords(grid, index - entry.first_item)
    rank, split = divided(number, entry.splits)
    tile = tl.where(rank < 0, -1, entry.tiles - 1 - rank)
    return ListedItem(
        entry.seq, head, tile, split, entry.splits, entry.first_place, entry.first_segment + split
    )


@triton.jit
def listed_place(first_place, splits, row):
    """Where the first partial result of a sequence's row lies. Its others follow."""
    return first_place + row.to(tl.int64) * splits


@triton.jit
def row_group_count(work):
    return _fresh(work.header + ROW_GROUPS)


@triton.jit
def row_group(work, number, q_heads):
    """The entry of the sequence whose rows these are, and their numbers within it."""
    owner = _owner(work.group_ends, work.count, number, tl.arange(0, 32))
    entry, end = _entry_at(work, owner), _fresh(work.group_ends + owner)
    first = end - tl.cdiv(entry.seq.q_len * q_heads, GROUP_ROWS)
    return entry, (number - first) * GROUP_ROWS + tl.arange(0, GROUP_ROWS)


@triton.jit
def first_item(work):
    """For a kernel with one CTA on each SM. Some begin in each queue, so that reads overlap arithmetic."""
    past = tl.program_id(0) - _fresh(work.header + COMPUTE_CTAS)
    index = tl.where(past < 0, tl.program_id(0), _fresh(work.header + COMPUTE_END) + past)
    return _settled(work, QueueCursor(index, (past >= 0).to(tl.int32), index * 0 + 2))


@triton.jit
def next_item(work, cursor):
    return _settled(work, QueueCursor(_drawn(work, cursor.queue), cursor.queue, cursor.queues_left))


@triton.jit
def _drawn(work, queue):
    return tl.atomic_add(work.header + COMPUTE_NEXT + queue, 1, sem="relaxed")


@triton.jit
def _settled(work, cursor):
    """A CTA whose queue is empty goes over to the other. With no queue left it has no item."""
    index, queue, left = cursor
    while (left > 0) & (index >= _fresh(work.header + COMPUTE_END + queue)):
        queue, left = 1 - queue, left - 1
        if left > 0:
            index = _drawn(work, queue)
    return QueueCursor(index, queue, left)
