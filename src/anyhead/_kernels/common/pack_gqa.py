"""Tiles whose rows are (query, head of the group) pairs. They share a KV head, which is then read once.

A program has one such tile, or one split of its keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, gain_at, result_rows, store_statistics, unless_lost
from anyhead._kernels.common.arithmetic import divided, flag
from anyhead._kernels.common.block_range import key_blocks, listed_blocks
from anyhead._kernels.common.heads import store_chunks
from anyhead._kernels.common.kv_cache import find_key_list, scale_of
from anyhead._kernels.common.pdl import pdl_wait
from anyhead._kernels.common.scheduler.split_kv import Split, blocks_of_split, find_split, place_of
from anyhead._kernels.common.scheduler.tiles import find_query_tile, tile_coords, tiles_per_batch
from anyhead._kernels.common.scheduler.work_list import item_count, listed_item, listed_place
from anyhead._kernels.common.sequences import is_sized_in_memory, visible_keys
from anyhead._kernels.common.softmax import finalize


class PackedGrid(NamedTuple):
    tiles: Value  # a TileGrid over the KV heads
    rows_per_token: Value  # the group, padded to whole tiles when each query selects its own keys


class PackedTile(NamedTuple):
    seq: Value
    batch: Value
    kv_head: Value
    slice: Value
    first_row: Value
    first_token: Value
    last_token: Value
    scale: Value  # with K's own
    split: Value


class Rows(NamedTuple):
    token: Value  # a row that does not exist repeats one that does, so that it is safe to read
    head: Value
    ok: Value


class Output(NamedTuple):
    result: Value
    partials: Value
    work: Value  # a WorkList, or None


@triton.jit
def _in_grid(
    seqs, partials, grid, sequence,
    block_q: tl.constexpr, block_k: tl.constexpr, pdl: tl.constexpr, has_ptx: tl.constexpr,
):  # fmt: skip
    if is_sized_in_memory(seqs):
        pdl_wait(pdl)
    per_sequence, batches = tiles_per_batch(grid.tiles), grid.tiles.batches
    count = per_sequence * batches
    split = find_split(partials, seqs.kv_lens, per_sequence, batches, sequence, block_k, has_ptx)
    # Programs start in the order of their numbers, and a causal mask makes the last tiles the longest.
    batch, kv_head, slice, tile = tile_coords(grid.tiles, tl.maximum(count - 1 - split.tile, 0))
    tile = tl.where(split.tile < count, tile, grid.tiles.tiles)
    seq, first_row = find_query_tile(seqs, batch, tile, grid.rows_per_token, block_q)
    return seq, batch, kv_head, slice, first_row, split


@triton.jit
def _in_list(work, grid, lane, block_q: tl.constexpr, pdl: tl.constexpr):
    """The host launches as many programs as there can be items."""
    pdl_wait(pdl)
    index, count = tl.program_id(0), item_count(work)
    item = listed_item(work, index, lane)
    kv_head, slice = item.head, index * 0
    if grid.tiles.slices is not None:
        kv_head, slice = divided(item.head, grid.tiles.slices)
    first_row = tl.where(
        (index < count) & (item.tile >= 0), item.tile * block_q, item.seq.q_len * grid.rows_per_token
    )
    split = Split(index, item.split, item.splits, item.first_place, item.splits > 1)
    return item.seq, item.seq.index % grid.tiles.batches, kv_head, slice, first_row, split


@triton.jit
def find_packed_tile(
    seqs, scoring, k_scales, output, grid, sequence, lane,
    block_q: tl.constexpr, block_k: tl.constexpr, pdl: tl.constexpr, has_ptx: tl.constexpr = True,
):  # fmt: skip
    """This program's tile. It has waited for the kernels before.

    `sequence` is as for `find_split`, and `lane` is a range of 32.
    """
    if output.work is None:
        found = _in_grid(seqs, output.partials, grid, sequence, block_q, block_k, pdl, has_ptx)
    else:
        found = _in_list(output.work, grid, lane, block_q, pdl)
    seq, batch, kv_head, slice, first_row, split = found
    first_token = divided(first_row, grid.rows_per_token)[0]
    last_token = tl.minimum(divided(first_row + block_q - 1, grid.rows_per_token)[0], seq.q_len - 1)
    pdl_wait(pdl)
    scale = scoring.scale * scale_of(k_scales, kv_head)
    return PackedTile(seq, batch, kv_head, slice, first_row, first_token, last_token, scale, split)


@triton.jit
def blocks_to_visit(tile, selection, scoring, block_k: tl.constexpr):
    """This program's range of blocks: of the keys, or of the tile's list of them."""
    blocks = key_blocks(tile.seq, tile.first_token, tile.last_token, scoring, block_k)
    if selection is not None:
        blocks = listed_blocks(blocks, find_key_list(selection, tile.seq, tile.first_token).length, block_k)
    return blocks_of_split(tile.split, blocks)


@triton.jit
def tile_window(tile, scoring):
    """The keys that any of the tile's queries sees, from the first to one past the last."""
    return visible_keys(tile.seq, tile.first_token, scoring)[0], visible_keys(
        tile.seq, tile.last_token, scoring
    )[1]


@triton.jit
def rows_of(tile, seqs, grid, number):
    token, member = divided(tile.first_row + number, grid.rows_per_token)
    return Rows(
        tl.minimum(token, tl.maximum(tile.last_token, 0)),
        tile.kv_head * seqs.group + tl.minimum(member, seqs.group - 1),
        (token < tile.seq.q_len) & (member < seqs.group),
    )


@triton.jit
def query_rows(q, tile, rows):
    start = q.data + tile.seq.index * q.batch_stride + rows.head.to(tl.int64) * q.head_stride
    return start + (tile.seq.q_start + rows.token).to(tl.int64) * q.token_stride


@triton.jit
def store_rows(acc_o, places, max_score, row_sum, leads, tile, rows, seqs, output, v_dim: tl.constexpr):
    """Stores chunks of the accumulator, each in its places. Whoever `leads` also stores the statistics."""
    result, partials, split = output.result, output.partials, tile.split
    token = tile.seq.q_start + rows.token
    row, rows_per_sequence = token * seqs.q_heads + rows.head, seqs.q_len * seqs.q_heads
    leads, row_sum = rows.ok & flag(leads), unless_lost(row_sum, result, tile.seq)
    if split.is_partial:
        if output.work is None:
            place = place_of(split.first, split.count, rows_per_sequence, row) + split.number
        else:
            place = (
                listed_place(split.first, split.count, rows.token * seqs.q_heads + rows.head) + split.number
            )
        factor = tl.where(rows.ok, 1.0, 0.0)
        store_chunks(partials.acc_o + place * v_dim, rows.ok, acc_o, places, factor, v_dim)
        tl.store(partials.stats + place * 2, max_score, leads)
        tl.store(partials.stats + place * 2 + 1, row_sum, leads)
    else:
        factor, lse = finalize(max_score, row_sum, result.sinks, rows.head)
        out, factor = result.out, factor * gain_at(result, rows.head, rows.ok)
        starts = result_rows(out, tile.batch * rows_per_sequence + row, tile.batch, token, rows.head, v_dim)
        store_chunks(starts, rows.ok, acc_o, places, factor, v_dim, out.column_stride)
        lse_row = result.lse + (tile.batch * seqs.q_heads + rows.head) * seqs.q_len
        store_statistics(result, lse_row + token, lse, max_score, row_sum, leads)
