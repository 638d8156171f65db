"""The tile scheduler of a kernel with one CTA on each SM.

    work = first_work(scheduler)
    while has_work(scheduler, work):
        ... work_item(scheduler, work) ...
        work = next_work(scheduler, work)

- Static: CTA i takes tiles i, i + CTAs, and so on. Where there are too few tiles, it takes their splits.
- Dynamic: a CTA takes its first tile so, and each later one from a counter in global memory.
- Stream-K: the tiles of the last full wave and of the partial one are shared evenly, in parts of a tile. A
  tile that two CTAs share passes from the first to the second through a fix-up in scratch space.

It relies on these:

- CTAs start in the order of their numbers. A CTA waits only for a lower one: for CTA 0 to reset the counter,
  or for its neighbour's fix-up. So none waits for a CTA that cannot start, even on a partly occupied GPU.
- Stream-K never meets the dynamic scheduler, nor splits. Its shares assume equal tiles, and a CTA that drew
  tiles from the counter would reach its share at any time.
- Scratch space is never cleared. A raised flag holds 64 fixed random bits, and its last reader wipes it.

The compiler would work out all that follows from the arguments before the loop, and the producer would spill
it. Each tile would then wait for memory several times. So the arguments are `anchored` in the loop.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, null
from anyhead._kernels.common.arithmetic import anchored, divided, given
from anyhead._kernels.common.block_range import narrowed
from anyhead._kernels.common.pdl import pdl_wait
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import Plan

PARTS = tl.constexpr(1024)  # into which a tile's blocks can be cut
RAISED = tl.constexpr(0x7FF5_9C3A_7FD1_E64B)
# A CTA's phases. It begins with the head of the tile that its neighbour ends, and ends with the tail of the
# one that its other neighbour began. So a fix-up is stored long before it is needed.
_STREAM_K_HEAD, _WHOLE_TILES, _STREAM_K_MIDDLE, _STREAM_K_TAIL = map(tl.constexpr, range(4))


class Scheduler(NamedTuple):
    tiles: Value
    splits: Value  # of each tile's keys
    whole_tiles: Value  # or their splits; stream-K shares the other tiles
    stream_k_parts: Value  # a CTA's share, from one tile to under two; 0 without stream-K
    tile_counter: Value  # if given, a flag and the count of the tiles that were drawn


class Cursor(NamedTuple):
    phase: Value
    index: Value  # among the whole tiles


class WorkItem(NamedTuple):
    """It is empty if its parts are."""

    tile: Value
    split: Value
    first_part: Value
    end_part: Value


def scheduler_for(plan: Plan, tiles: int, device: torch.device) -> tuple[int, Scheduler]:
    """The count of CTAs, and their scheduler."""
    assert not (plan.uses_stream_k and (plan.schedules_dynamically or plan.splits > 1))
    items = tiles * plan.splits
    ctas = min(plan.persistent_ctas, items)
    shared = ctas + items % ctas if plan.uses_stream_k and items % ctas else 0
    is_dynamic = plan.schedules_dynamically and items > ctas
    counter = torch.empty(2, dtype=torch.int64, device=device) if is_dynamic else null(torch.int64, device)
    return ctas, Scheduler(tiles, plan.splits, items - shared, cdiv(shared * PARTS.value, ctas), counter)


@triton.jit
def reset_tile_counter(scheduler):
    """Each CTA calls it once, before its first tile."""
    if given(scheduler.tile_counter) & (tl.program_id(0) == 0):
        pdl_wait(True)
        tl.store(scheduler.tile_counter + 1, 0)
        tl.atomic_xchg(scheduler.tile_counter, RAISED, sem="release")


@triton.jit
def first_work(scheduler):
    return Cursor(tl.where(scheduler.stream_k_parts > 0, _STREAM_K_HEAD, _WHOLE_TILES), tl.program_id(0))


@triton.jit
def has_work(scheduler, cursor):
    return cursor.phase <= tl.where(scheduler.stream_k_parts > 0, _STREAM_K_TAIL, _WHOLE_TILES)


@triton.jit
def _anchored(scheduler):
    return Scheduler(*[anchored(x) for x in scheduler[:-1]], scheduler.tile_counter)


@triton.jit
def work_item(scheduler, cursor):
    phase, index = cursor
    scheduler = _anchored(scheduler)
    tile, split, start, end = index, index * 0, index * 0, index * 0 + PARTS
    if scheduler.splits > 1:
        tile, split = divided(index, scheduler.splits)
        start, end = [divided((split + i) * PARTS, scheduler.splits)[0] for i in (0, 1)]
    item = WorkItem(tile, split, start, tl.where(index < scheduler.whole_tiles, end, 0))
    if phase != _WHOLE_TILES:
        cta, shared = tl.program_id(0), (scheduler.tiles - scheduler.whole_tiles) * PARTS
        low = tl.minimum(cta * scheduler.stream_k_parts, shared)
        high = tl.minimum((cta + 1) * scheduler.stream_k_parts, shared)
        inner_low, inner_high = (low + (PARTS - 1)) // PARTS * PARTS, high // PARTS * PARTS
        start = tl.where(
            phase == _STREAM_K_HEAD, inner_high, tl.where(phase == _STREAM_K_MIDDLE, inner_low, low)
        )
        end = tl.where(
            phase == _STREAM_K_HEAD, high, tl.where(phase == _STREAM_K_MIDDLE, inner_high, inner_low)
        )
        item = WorkItem(
            scheduler.whole_tiles + start // PARTS, split * 0, start % PARTS, start % PARTS + end - start
        )
    return item


@triton.jit
def _next_whole_tile(scheduler, index):
    """A CTA draws once after each tile, so the draws are as many as the tiles. The last wipes the flag."""
    if given(scheduler.tile_counter):
        waiting = index < tl.num_programs(0)
        while waiting:
            pdl_wait(True)  # in case the first tile was empty
            waiting = tl.atomic_add(scheduler.tile_counter, 0, sem="acquire") != RAISED
        index = tl.atomic_add(scheduler.tile_counter + 1, 1, sem="relaxed").to(tl.int32)
        tl.store(scheduler.tile_counter, 0, index == scheduler.whole_tiles - 1)
    return index + tl.num_programs(0)


@triton.jit
def next_work(scheduler, cursor):
    phase, index = cursor
    scheduler = _anchored(scheduler)
    if phase == _WHOLE_TILES:
        index = _next_whole_tile(scheduler, index)
    return Cursor(phase + ((phase != _WHOLE_TILES) | (index >= scheduler.whole_tiles)), index)


@triton.jit
def blocks_of_item(item, blocks):
    """The item's part of its tile's range."""
    count = tl.maximum(blocks.end - blocks.first, 0).to(tl.int64)
    first, end = [
        blocks.first + (count * part // PARTS).to(tl.int32) for part in (item.first_part, item.end_part)
    ]
    return narrowed(blocks, first, end)
