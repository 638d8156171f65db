"""Tiles whose rows are (query, head of the group) pairs that share a KV head."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import convert, flag
from anyhead._kernels.common.pdl import pdl_wait
from anyhead._kernels.common.sequences import divided, find_tile, given, is_sized_in_memory
from anyhead._kernels.common.softmax import finalize
from anyhead._kernels.common.split_kv import find_split, place_of


class Grid(NamedTuple):
    """The tiles of a head come first, then V's slices, the heads and the batch."""

    m_tiles: Value
    slices: Value
    kv_heads: Value
    batches: Value
    rows_per_token: Value  # the group, padded to whole tiles when each query selects its own keys


class Tile(NamedTuple):
    seq: Value
    batch: Value
    kv_head: Value
    slice: Value
    first_row: Value
    first_token: Value
    last_token: Value
    scale: Value
    split: Value


class Rows(NamedTuple):
    token: Value  # rows that do not exist repeat one that does
    head: Value
    ok: Value


class Output(NamedTuple):
    result: Value
    partials: Value
    v_scales: Value


@triton.jit
def _scale_of(scales, kv_head):
    return tl.load(scales.data + kv_head * scales.head_stride, given(scales.data), other=1.0)


@triton.jit
def find_packed_tile(
    seqs,
    scoring,
    k_scales,
    partials,
    grid,
    sequence,
    block_q: tl.constexpr,
    block_k: tl.constexpr,
    pdl: tl.constexpr,
):
    """This program's. `sequence` is as for `find_split`. It ends by waiting for the kernels before."""
    if is_sized_in_memory(seqs):
        pdl_wait(pdl)
    per_sequence = grid.m_tiles * grid.slices * grid.kv_heads
    tiles = per_sequence * grid.batches
    split = find_split(partials, seqs.kv_lens, per_sequence, grid.batches, sequence, block_k, pdl)
    index = tl.maximum(tiles - 1 - split.tile, 0)  # from the last on, which a causal mask makes the longest
    index, m_tile = divided(index, grid.m_tiles)
    index, slice = divided(index, grid.slices)
    batch, kv_head = divided(index, grid.kv_heads)
    m_tile = tl.where(split.tile < tiles, m_tile, grid.m_tiles)
    seq, first_row = find_tile(seqs, batch, m_tile, grid.rows_per_token, block_q)
    first_token = divided(first_row, grid.rows_per_token)[0]
    last_token = tl.minimum(divided(first_row + block_q - 1, grid.rows_per_token)[0], seq.q_len - 1)
    pdl_wait(pdl)
    scale = scoring.scale * _scale_of(k_scales, kv_head)
    return Tile(seq, batch, kv_head, slice, first_row, first_token, last_token, scale, split)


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
def _store_chunks(starts, ok, acc_o, columns, factor, v_dim: tl.constexpr):
    for i in tl.static_range(len(acc_o)):
        chunk, column = convert(acc_o[i] * factor[:, None], starts.dtype.element_ty), columns[i][None, :]
        tl.store(starts[:, None] + column, chunk, ok[:, None] & (column < v_dim))


@triton.jit
def store_rows(acc_o, columns, max_score, row_sum, leads, tile, rows, seqs, output, v_dim: tl.constexpr):
    """Chunks of the rows' sums, each with its columns. Whoever `leads` also stores the statistics."""
    result, partials, split = output.result, output.partials, tile.split
    v_scale = _scale_of(output.v_scales, tile.kv_head)
    token = tile.seq.q_start + rows.token
    row, rows_per_sequence = token * seqs.q_heads + rows.head, seqs.q_len * seqs.q_heads
    leads = rows.ok & flag(leads)
    if split.is_partial:
        place = place_of(split.first, split.count, rows_per_sequence, row) + split.number
        factor = tl.where(rows.ok, v_scale, 0.0)
        _store_chunks(partials.acc_o + place * v_dim, rows.ok, acc_o, columns, factor, v_dim)
        tl.store(partials.stats + place * 2, max_score, leads)
        tl.store(partials.stats + place * 2 + 1, row_sum, leads)
    else:
        factor, lse = finalize(max_score, row_sum, result.sinks, rows.head)
        starts = result.out + (tile.batch * rows_per_sequence + row).to(tl.int64) * v_dim
        _store_chunks(starts, rows.ok, acc_o, columns, factor * v_scale * result.gain, v_dim)
        lse_row = result.lse + (tile.batch * seqs.q_heads + rows.head) * seqs.q_len
        tl.store(lse_row + token, lse, leads & given(result.lse))
