"""Finds the tile that an index stands for.

The host does not know the lengths of packed sequences. So a packed batch counts as one batch entry with a
spare tile for each sequence, and a program whose tile lies past its sequence's end has nothing to do.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import divided, given
from anyhead._kernels.common.sequences import packed_start, sequence_of
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, even_part

_SECTION_BYTES = 24 * 2**20  # that stream past at a time: about half the L2 cache


class TileGrid(NamedTuple):
    """An index counts a head's tiles first, then the slices of its columns, the heads and the batch."""

    tiles: Value  # of one head
    slices: Value  # None if a head is not sliced
    heads: Value
    batches: Value
    section: Value  # if not None, this many heads advance together


class TileCoords(NamedTuple):
    batch: Value
    head: Value
    slice: Value
    tile: Value


def query_grid(call: Call, heads: int, rows_per_token: int, block_q: int, slices: int = 1) -> TileGrid:
    rows = call.q.shape[1] * rows_per_token
    tiles = cdiv(rows, block_q) if call.packing is None else _packed_tiles(rows, call.batch, block_q)
    return TileGrid(tiles, slices if slices > 1 else None, heads, call.q.shape[0], None)


def key_grid(call: Call, block_k: int, slices: int = 1) -> TileGrid:
    batches, keys, heads, _ = call.k.data.shape
    is_packed = call.packing is not None and call.packing.kv_starts is not None
    tiles = _packed_tiles(keys, call.batch, block_k) if is_packed else cdiv(keys, block_k)
    return TileGrid(tiles, slices if slices > 1 else None, heads, batches, None)


def heads_that_fit(streamed_bytes: int) -> int:
    return max(_SECTION_BYTES // streamed_bytes, 1)


def in_sections(grid: TileGrid, streamed_bytes: int, sharers: int, least: int = 1) -> TileGrid:
    """Tiles of one length run side by side, so that no long one starts late.

    A section has as many heads as the L2 cache holds, where each `sharers` of them read the same bytes.
    """
    most, heads = max(heads_that_fit(streamed_bytes) * sharers, least), grid.heads * grid.batches
    return grid._replace(section=even_part(heads, most))  # a small last one would start too late


def tile_count(grid: TileGrid) -> int:
    return grid.tiles * (grid.slices or 1) * grid.heads * grid.batches


def _packed_tiles(rows: int, sequences: int, block: int) -> int:
    """The tokens before the first sequence and after the last count as two more sequences."""
    return rows // block + sequences + 2


@triton.jit
def tiles_per_batch(grid):
    return grid.tiles * grid.heads if grid.slices is None else grid.tiles * grid.slices * grid.heads


@triton.jit
def tile_coords(grid, index):
    slice = index * 0
    if grid.section is None:
        batch_head, tile = divided(index, grid.tiles)
        if grid.slices is not None:
            batch_head, slice = divided(batch_head, grid.slices)
    else:
        section, place = divided(index, grid.section * grid.tiles)
        first = section * grid.section
        tile, batch_head = divided(place, tl.minimum(grid.section, grid.heads * grid.batches - first))
        batch_head += first
    batch, head = divided(batch_head, grid.heads)
    return TileCoords(batch, head, slice, tile)


@triton.jit
def _first_tile(starts, index, count, tokens, rows_per_token, block):
    """With a spare tile for each sequence, this rises with `index` and needs no table from the host."""
    return packed_start(starts, index, count, tokens) * rows_per_token // block + index + 1


@triton.jit
def _bisected(starts, count, tokens, tile, rows_per_token, block):
    """The packed sequence that owns a tile, and the tile's number within it."""
    low, high = tile * 0 - 1, count
    while low < high:
        middle = (low + high + 1) >> 1
        reached = _first_tile(starts, middle, count, tokens, rows_per_token, block) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low, tile - _first_tile(starts, low, count, tokens, rows_per_token, block)


@triton.jit
def _counted(seqs, rank, tiles, rows_per_token, lane, block_q: tl.constexpr):
    """As `_bisected`, with a lane for each sequence. It counts back from the last tile; spare ones follow."""
    start, end = [packed_start(seqs.q_starts, lane + i, seqs.count, seqs.q_len) for i in (-1, 0)]
    own = (tl.maximum(end - start, 0) * rows_per_token + block_q - 1) // block_q
    tile = tl.sum(own, 0) - 1 - rank - (tl.cumsum(own, 0) - own)
    owns = (tile >= 0) & (tile < own)
    return tl.min(tl.where(owns, lane - 1, seqs.count), 0), tl.min(tl.where(owns, tile, tiles), 0)


@triton.jit
def find_query_tile(seqs, batch, tile, rows_per_token, block_q):
    """The tile's sequence, and its first row there, which may lie past the sequence's end."""
    owner = batch
    if given(seqs.q_starts):
        owner, tile = _bisected(seqs.q_starts, seqs.count, seqs.q_len, tile, rows_per_token, block_q)
    return sequence_of(seqs, owner), tile * block_q


@triton.jit
def find_ranked_query_tile(seqs, batch, rank, tiles, rows_per_token, lane, block_q: tl.constexpr):
    """As `find_query_tile`, from the last tile back. With few sequences, the spare tiles all come last."""
    owner, tile = batch, tiles - 1 - rank
    if given(seqs.q_starts):
        if seqs.count + 2 <= lane.shape[0]:
            owner, tile = _counted(seqs, rank, tiles, rows_per_token, lane, block_q)
        else:
            owner, tile = _bisected(seqs.q_starts, seqs.count, seqs.q_len, tile, rows_per_token, block_q)
    return sequence_of(seqs, owner), tile * block_q


@triton.jit
def find_key_tile(seqs, batch, tile, block_k: tl.constexpr):
    """As `find_query_tile`, for a tile of keys."""
    owner = batch
    if given(seqs.kv_starts):
        owner, tile = _bisected(seqs.kv_starts, seqs.count, seqs.kv_len, tile, 1, block_k)
    return sequence_of(seqs, owner), tile * block_k


@triton.jit
def coords_with_last_section(grid, last_section, index):
    """As `tile_coords`, where the heads from number `last_section` on are one section, however many."""
    count = grid.heads * grid.batches
    is_last = index >= last_section * grid.tiles
    first, end = tl.where(is_last, last_section, 0), tl.where(is_last, count, last_section)
    part = TileGrid(grid.tiles, None, end - first, 1, tl.where(is_last, count, grid.section))
    _, head, slice, tile = tile_coords(part, index - first * grid.tiles)
    batch, head = divided(first + head, grid.heads)
    return TileCoords(batch, head, slice, tile)
