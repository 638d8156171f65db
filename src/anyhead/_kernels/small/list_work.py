"""Makes a `WorkList`, in one program with a lane for each sequence. It is brief, as attention waits for it.

A sequence whose tiles are long beside a processor's share of the batch is split, while the room lasts.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, sequences
from anyhead._kernels.common.arithmetic import clamp, given
from anyhead._kernels.common.block_range import key_blocks
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.tiles import heads_that_fit
from anyhead._kernels.common.scheduler.work_list import (
    BUCKETS,
    COMPUTE_CTAS,
    COMPUTE_END,
    COMPUTE_NEXT,
    FIELDS,
    GROUP_ROWS,
    HEADER,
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
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import Plan

_MAX_SPLITS = tl.constexpr(plans.MAX_SPLITS)
# In keys. A tile with many rows has large partial results, so its splits must be long.
_TILE_START, _SHORT_SPLIT, _LONG_SPLIT = tl.constexpr(128), tl.constexpr(256), tl.constexpr(1536)
_FEW_ROWS = 64  # of one KV head, which leave a sequence bound by memory
_LANES = (32, 256, plans.MAX_LISTED_BATCH + 2)


@dataclass(frozen=True)
class ListTraits:
    lanes: int
    block_q: int
    together: int  # KV heads of a tile
    block_k: int
    segment: int  # in blocks; 0 if the keys may be split anywhere
    is_persistent: bool
    pdl: bool


class Tiles(NamedTuple):
    rows_per_token: Value
    tokens: Value  # that a tile holds at least in part
    few_tokens: Value
    section_keys: Value  # of one KV head, that the L2 cache holds
    sharers: Value  # heads that read one KV head


@triton.jit
def _keys_seen(seq, first_token, last_token, scoring, block_k: tl.constexpr):
    blocks = key_blocks(seq, first_token, last_token, scoring, block_k)
    return ((blocks.end - blocks.first) * block_k).to(tl.float32)


@triton.jit
def _wanted_splits(shortest, longest, is_few, share, waves):
    """Rounded down, so that equal sequences fill whole waves. A new prompt's short tiles fill the last."""
    ratio = (longest + _TILE_START) * 1.001 / share
    of_few = tl.minimum(waves * ratio, longest * (1 / _SHORT_SPLIT))
    of_many = tl.maximum(
        tl.minimum(4 * ratio, shortest * (1 / _LONG_SPLIT)),
        tl.minimum(ratio + 0.5, longest * (0.5 / _SHORT_SPLIT)),
    )
    return clamp(tl.where(is_few, of_few, of_many), 1.0, 1.0 * _MAX_SPLITS).to(tl.int32)


@triton.jit
def _store_header(work, totals, compute_share, programs):
    """The first queue gets a few CTAs less than its share, so that its short tiles come last of all."""
    compute_end, end = tl.sum(tl.where(tl.arange(0, BUCKETS) < BUCKETS // 2, totals, 0), 0), tl.sum(totals, 0)
    ctas = tl.where(compute_end == end, programs, (0.85 * compute_share * programs).to(tl.int32))
    tl.store(work.header + COMPUTE_END, compute_end)
    tl.store(work.header + ITEMS, end)
    tl.store(work.header + COMPUTE_CTAS, ctas)
    tl.store(work.header + COMPUTE_NEXT, ctas)
    tl.store(work.header + MEMORY_NEXT, compute_end + programs - ctas)


@triton.jit
def list_work(seqs, scoring, work, tiles, programs, waves, places, traits: tl.constexpr):
    pdl_launch_dependents(traits.pdl)
    pdl_wait(traits.pdl)
    number = tl.arange(0, traits.lanes)
    exists = number < work.count
    seq = sequence_of(seqs, tl.minimum(number, work.count - 1) - given(seqs.q_starts).to(tl.int32))
    q_len = tl.where(exists, tl.maximum(seq.q_len, 0), 0)
    count, per_tile = tl.cdiv(q_len * tiles.rows_per_token, traits.block_q), tl.minimum(tiles.tokens, q_len)
    early = _keys_seen(seq, q_len * 0, per_tile - 1, scoring, traits.block_k)
    late = _keys_seen(seq, q_len - per_tile, q_len - 1, scoring, traits.block_k)
    longest, is_few, unsplit = tl.maximum(early, late), q_len <= tiles.few_tokens, count * work.heads
    cost = unsplit.to(tl.float32) * ((early + late) * 0.5 + _TILE_START)
    share = tl.maximum(tl.sum(cost, 0), 1.0) / programs

    if not traits.is_persistent:  # tiles of about one length end together in a single wave
        is_alike = tl.max(tl.where(count > 0, longest, 0.0), 0) * tl.sum(unsplit, 0) < 1.2 * share * programs
        waves = tl.where(is_alike, 1, waves)
    splits, first_segment = _wanted_splits(tl.minimum(early, late), longest, is_few, share, waves), q_len * 0
    if traits.segment > 0:
        blocks = key_blocks(seq, q_len * 0, q_len - 1, scoring, traits.block_k)
        first_segment = blocks.first // traits.segment
        splits = tl.where(splits > 1, (blocks.end - 1) // traits.segment + 1 - first_segment, 1)
    if traits.is_persistent:
        room = (q_len * seqs.q_heads).to(tl.int64) * tl.where(splits > 1, splits, 0)
    else:  # so the room also limits the programs that splitting adds
        room = unsplit.to(tl.int64) * (2 * traits.block_q * traits.together * (splits - 1))
    end_place = tl.cumsum(room, 0)
    splits = tl.where(end_place <= places, splits, 1)

    bucket = 2 * is_few.to(tl.int32) + (3 * longest < share * splits.to(tl.float32)).to(tl.int32)
    is_in = tl.arange(0, BUCKETS)[:, None] == bucket[None, :]
    items = tl.where(is_in, (unsplit * splits)[None, :], 0)
    totals = tl.sum(items, 1)
    ends = tl.cumsum(items, 1) + (tl.cumsum(totals, 0) - totals)[:, None]
    tl.store(
        work.item_ends + tl.arange(0, BUCKETS)[:, None] * work.count + number[None, :], ends, exists[None, :]
    )
    first_item = tl.sum(tl.where(is_in, ends - items, 0), 0)
    # Even sections that the L2 cache holds. A sequence's only tile shares its keys with no other.
    heads = work.heads.to(tl.float32)
    most = tl.maximum(tl.floor(tiles.section_keys / tl.maximum(longest, 1.0)), 1.0) * tiles.sharers
    section = tl.where(
        count > 1, tl.ceil(0.999 * heads / tl.ceil(0.999 * heads / most)).to(tl.int32), work.heads
    )
    entry = Entry(seq, first_item, count, splits, (end_place - room).to(tl.int32), first_segment, section)
    store_entries(work, number, entry, exists)
    group_ends = tl.cumsum(tl.where(splits > 1, tl.cdiv(q_len * seqs.q_heads, GROUP_ROWS), 0), 0)
    tl.store(work.group_ends + number, group_ends, exists)
    tl.store(work.header + ROW_GROUPS + number * 0, group_ends, number == work.count - 1)
    compute_share = (
        tl.sum(tl.where(is_few, 0.0, cost), 0) / (share * programs) if traits.is_persistent else 0.0
    )
    _store_header(work, totals, compute_share, programs)


def listing(
    call: Call, plan: Plan, heads: int, rows_per_token: int, block_q: int, segment: int = 0, together: int = 1
) -> tuple[WorkList, Launch]:
    """Room for the list, and the launch that fills it. `heads` have tiles of their own."""
    assert plan.config is not None and plan.listing is not None
    count = call.batch + 2 * (call.packing is not None)  # with the tokens before and after all sequences
    sizes = (HEADER.value, count * FIELDS.value, count * BUCKETS.value, count)
    header, entries, item_ends, group_ends = (call.q.new_empty(size, dtype=torch.int32) for size in sizes)
    work = WorkList(header, entries, item_ends, group_ends, count, heads)
    tiles = Tiles(
        rows_per_token,
        cdiv(block_q, rows_per_token),
        max(_FEW_ROWS // call.group, 1),
        float(heads_that_fit(call.k.row_bytes + call.v.row_bytes)),
        cdiv(heads, call.k.heads),
    )
    lanes = next(lanes for lanes in _LANES if count <= lanes)
    traits = ListTraits(
        lanes, block_q, together, plan.config.block_k, segment, plan.persistent_ctas > 0, plan.pdl
    )
    given = (sequences(call), scoring_of(replace(call, mods=None)), work, tiles, *plan.listing, traits)
    options = (("num_warps", min(lanes // 32, 16)), *pdl_options(plan.pdl))
    return work, Launch(list_work, 1, given, options, work[:4])
