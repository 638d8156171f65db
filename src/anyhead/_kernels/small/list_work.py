"""Makes a `WorkList`. One program walks the sequences three times: for their cost, their order and their entries.

Sequences whose tiles are long beside a processor's share of the batch are split, while the room lasts. Within
each queue, long items come first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, sequences
from anyhead._kernels.common.arithmetic import clamp, given
from anyhead._kernels.common.block_range import key_blocks
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler import work_list
from anyhead._kernels.common.scheduler.tiles import heads_that_fit
from anyhead._kernels.common.scheduler.work_list import (
    COMPUTE_CTAS,
    COMPUTE_END,
    COMPUTE_NEXT,
    GROUP_ROWS,
    ITEMS,
    MEMORY_NEXT,
    ROW_GROUPS,
    Entry,
    WorkList,
    store_entries,
)
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.sequences import sequence_of
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec import plan as plans
from anyhead._spec.call import Call
from anyhead._spec.plan import Plan

_AT_ONCE = tl.constexpr(256)  # sequences
_LEVELS = tl.constexpr(4)  # of length, within a queue
_MAX_SPLITS = tl.constexpr(plans.MAX_SPLITS)
# In keys. A tile with many rows has large partial results, so its splits must be long.
_TILE_START, _SHORT_SPLIT, _LONG_SPLIT = tl.constexpr(128), tl.constexpr(256), tl.constexpr(1536)
_FEW_ROWS = 64  # of one KV head, which leave a sequence bound by memory


class Tiles(NamedTuple):
    rows_per_token: Value
    block_q: Value
    block_k: Value
    few_tokens: Value
    segment: Value  # in blocks; 0 if the keys may be split anywhere
    section_keys: Value  # of one KV head, that the L2 cache holds
    sharers: Value  # heads that read one KV head


class Room(NamedTuple):
    programs: Value  # that run at once
    waves: Value  # of splits to aim for, where memory is the bound
    places: Value  # for partial results
    spare_items: Value  # that splitting may add


class Sizes(NamedTuple):
    """Of each sequence. Lengths are in keys."""

    seq: Value
    exists: Value
    tiles: Value
    shortest: Value
    longest: Value
    blocks: Value  # the range of all its tiles
    is_few: Value


@triton.jit
def _sizes(seqs, scoring, work, tiles, first):
    number = first + tl.arange(0, _AT_ONCE)
    seq = sequence_of(seqs, tl.minimum(number, work.count - 1) - given(seqs.q_starts).to(tl.int32))
    q_len = tl.where(number < work.count, tl.maximum(seq.q_len, 0), 0)
    per_tile = tl.minimum(tl.cdiv(tiles.block_q, tiles.rows_per_token), q_len)
    early = key_blocks(seq, q_len * 0, per_tile - 1, scoring, tiles.block_k)
    late = key_blocks(seq, q_len - per_tile, q_len - 1, scoring, tiles.block_k)
    first_keys, last_keys = (early.end - early.first) * tiles.block_k, (late.end - late.first) * tiles.block_k
    return Sizes(
        seq,
        number < work.count,
        tl.cdiv(q_len * tiles.rows_per_token, tiles.block_q),
        tl.minimum(first_keys, last_keys),
        tl.maximum(first_keys, last_keys),
        key_blocks(seq, q_len * 0, q_len - 1, scoring, tiles.block_k),
        q_len <= tiles.few_tokens,
    )


@triton.jit
def _wanted_splits(sizes, share, tiles, room):
    """Rounded down, so that equal sequences fill whole waves. A fresh prompt's short tiles fill its last one."""
    ratio = tl.minimum((sizes.longest + _TILE_START).to(tl.float32) / share * 1.001, 1.0 * _MAX_SPLITS)
    of_few = tl.minimum((room.waves * ratio).to(tl.int32), sizes.longest // _SHORT_SPLIT)
    of_many = tl.maximum(
        tl.minimum((4 * ratio).to(tl.int32), sizes.shortest // _LONG_SPLIT),
        tl.minimum((ratio + 0.5).to(tl.int32), sizes.longest // (2 * _SHORT_SPLIT)),
    )
    splits = clamp(tl.where(sizes.is_few, of_few, of_many), 1, _MAX_SPLITS)
    if tiles.segment > 0:
        segments = (sizes.blocks.end - 1) // tiles.segment - sizes.blocks.first // tiles.segment + 1
        splits = tl.where(splits > 1, segments, 1)
    return splits


@triton.jit
def _shared_out(sizes, share, used, q_heads, heads, tiles, room):
    """Each sequence's splits, its first place and its bucket; and the places and spare items asked for so far."""
    splits = _wanted_splits(sizes, share, tiles, room)
    is_split = (splits > 1) & (sizes.tiles > 0)
    places = tl.where(is_split, (sizes.seq.q_len * q_heads).to(tl.int64) * splits, 0)
    spare = (sizes.tiles * heads).to(tl.int64) * (splits - 1)
    ends = used[0] + tl.cumsum(places, 0)
    splits = tl.where(
        is_split & (ends <= room.places) & (used[1] + tl.cumsum(spare, 0) <= room.spare_items), splits, 1
    )
    length = (sizes.longest // splits).to(tl.float32)
    bucket = sizes.is_few.to(tl.int32) * _LEVELS
    for level in tl.static_range(1, _LEVELS):
        bucket += (length * 2.5**level < share).to(tl.int32)
    is_in = (bucket[:, None] == tl.arange(0, 2 * _LEVELS)[None, :]) & sizes.exists[:, None]
    return (
        splits,
        (ends - places).to(tl.int32),
        is_in,
        (used[0] + tl.sum(places, 0), used[1] + tl.sum(spare, 0)),
    )


@triton.jit
def _counts(is_in, items):
    """One sum serves for both. The items are the high half, whose overflow cannot disturb a position."""
    return tl.where(is_in, (items.to(tl.int64)[:, None] << 32) + 1, 0)


@triton.jit
def list_work(seqs, scoring, work, tiles, room, pdl: tl.constexpr):
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    costs, of_many = tl.zeros([_AT_ONCE], tl.float32), tl.zeros([_AT_ONCE], tl.float32)
    for first in tl.range(0, work.count, _AT_ONCE, num_stages=1):
        sizes = _sizes(seqs, scoring, work, tiles, first)
        cost = (sizes.tiles * work.heads).to(tl.float32) * (
            (sizes.shortest + sizes.longest) // 2 + _TILE_START
        )
        costs, of_many = costs + cost, of_many + tl.where(sizes.is_few, 0.0, cost)
    total = tl.maximum(tl.sum(costs, 0), 1.0)
    share, nothing = total / room.programs, (work.count * 0).to(tl.int64)

    counts, used = tl.zeros([2 * _LEVELS], tl.int64), (nothing, nothing)
    for first in tl.range(0, work.count, _AT_ONCE, num_stages=1):
        sizes = _sizes(seqs, scoring, work, tiles, first)
        splits, _, is_in, used = _shared_out(sizes, share, used, seqs.q_heads, work.heads, tiles, room)
        counts += tl.sum(_counts(is_in, sizes.tiles * work.heads * splits), 0)
    _store_header(work, counts, tl.sum(of_many, 0) / total, room)

    starts, used, groups = tl.cumsum(counts, 0) - counts, (nothing, nothing), work.count * 0
    for first in tl.range(0, work.count, _AT_ONCE, num_stages=1):
        sizes = _sizes(seqs, scoring, work, tiles, first)
        splits, first_place, is_in, used = _shared_out(
            sizes, share, used, seqs.q_heads, work.heads, tiles, room
        )
        items = sizes.tiles * work.heads * splits
        ends = tl.sum(tl.where(is_in, starts[None, :] + tl.cumsum(_counts(is_in, items), 0), 0), 1)
        starts += tl.sum(_counts(is_in, items), 0)
        position, end = ends.to(tl.int32) - 1, (ends >> 32).to(tl.int32)
        most = tl.maximum(tiles.section_keys // tl.maximum(sizes.longest, 1), 1) * tiles.sharers
        section = tl.where(sizes.tiles > 1, tl.cdiv(work.heads, tl.cdiv(work.heads, most)), work.heads)
        first_segment = sizes.blocks.first // tl.maximum(tiles.segment, 1)
        entry = Entry(sizes.seq, end - items, sizes.tiles, splits, first_place, first_segment, section)
        store_entries(work, position, entry, sizes.exists)
        own_groups = tl.where(splits > 1, tl.cdiv(sizes.seq.q_len * seqs.q_heads, GROUP_ROWS), 0)
        number = first + tl.arange(0, _AT_ONCE)
        tl.store(work.item_ends + position, end, sizes.exists)
        tl.store(work.positions + number, position, sizes.exists)
        tl.store(work.group_ends + number, groups + tl.cumsum(own_groups, 0), sizes.exists)
        groups += tl.sum(own_groups, 0)
    tl.store(work.header + ROW_GROUPS, groups)


@triton.jit
def _store_header(work, counts, compute_share, room):
    """The first queue gets a few CTAs less than its share, so that its short tiles are the last items of all."""
    items = (counts >> 32).to(tl.int32)
    compute_end, end = tl.sum(tl.where(tl.arange(0, 2 * _LEVELS) < _LEVELS, items, 0), 0), tl.sum(items, 0)
    ctas = tl.where(compute_end == end, room.programs, (0.85 * compute_share * room.programs).to(tl.int32))
    tl.store(work.header + COMPUTE_END, compute_end)
    tl.store(work.header + ITEMS, end)
    tl.store(work.header + COMPUTE_CTAS, ctas)
    tl.store(work.header + COMPUTE_NEXT, ctas)
    tl.store(work.header + MEMORY_NEXT, compute_end + room.programs - ctas)


def listing(
    call: Call, plan: Plan, heads: int, rows_per_token: int, block_q: int, segment: int = 0
) -> tuple[WorkList, Launch]:
    """Room for the list, and the launch that fills it. `heads` have tiles of their own."""
    assert plan.config is not None and plan.listing is not None
    count = call.batch + 2 * (call.packing is not None)  # with the tokens before and after all sequences
    sizes = (work_list.HEADER.value, count, count * work_list.FIELDS.value, count, count)
    tables = [torch.empty(size, dtype=torch.int32, device=call.q.device) for size in sizes]
    work = WorkList(*tables, count, heads)
    tiles = Tiles(
        rows_per_token,
        block_q,
        plan.config.block_k,
        max(_FEW_ROWS // call.group, 1),
        segment,
        heads_that_fit(call.k.row_bytes + call.v.row_bytes),
        heads // call.k.heads,
    )
    given = (sequences(call), scoring_of(call), work, tiles, Room(*plan.listing), plan.pdl)
    return work, Launch(list_work, 1, given, (("num_warps", 8), *pdl_options(plan.pdl)), tuple(tables))
