from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.decoding.products import add_values, as_rows, multiply_keys, product_layout
from anyhead._kernels.decoding.ring import Stored, await_copies, leads_of, look_up, make_ring, slot_start, start_copies
from anyhead._kernels.gluon import gl, jit
from anyhead._kernels.parts.hidden import hidden_blocks
from anyhead._kernels.parts.keys import blocks_to_visit, find_key_list
from anyhead._kernels.parts.overlap import admit_next_kernel
from anyhead._kernels.parts.row_tiles import find_row_tile, query_rows, rows_of, store_rows
from anyhead._kernels.parts.scores import apply_entries, bias, columns, hide_outside_band, load_entries
from anyhead._kernels.parts.sequences import whole_blocks
from anyhead._kernels.parts.shares import MAX_BALANCED
from anyhead._kernels.parts.softmax import natural_peak, no_keys_yet, raise_level, weights_at


@dataclass(frozen=True)
class Shape:
    k: Stored
    v: Stored
    dtype: gl.dtype
    block_q: int
    block_k: int
    warps: int
    stages: int
    v_start: int  # within a slot of the ring
    slot_bytes: int
    ring_bytes: int
    v_in_k: bool
    gathered: bool
    scattered: bool  # gathered or paged
    overlaps: bool
    biased: bool
    masked: bool


class Inputs(NamedTuple):
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value


class State(NamedTuple):
    sums: Value
    level: Value
    totals: Value  # of the weights at each place in a block


@jit
def _range_along(matrix, axis: gl.constexpr):
    return gl.arange(0, matrix.shape[axis], gl.SliceLayout(1 - axis, matrix.type.layout))


@jit
def _load_queries(q, tile, seqs, grid, shape: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [shape.warps, 1], [1, 0])
    rows = rows_of(tile, seqs, grid, gl.arange(0, shape.block_q, gl.SliceLayout(1, layout)))
    starts, units = query_rows(q, tile, rows)[:, None], ()
    for first in gl.static_range(0, gl.constexpr(shape.k.dim), 32):
        column = first + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
        units += (gl.load(starts + columns(q, column), rows.ok[:, None] & (column < shape.k.dim), other=0.0),)
    return units


@jit
def _fill_ring(ring, inputs, tile, first, end, shape: gl.constexpr):
    for slot in range(shape.stages - 1):
        look_up(ring, slot, inputs, tile, first + slot, end, shape)
        start_copies(ring, slot, first + slot < end, shape)


@jit
def _logits(like, ring, slot, start, q, inputs, tile, rows, block, shape: gl.constexpr, load_k: gl.constexpr):
    seq, scoring, origin, step = tile.seq, inputs.scoring, block * shape.block_k, _range_along(like, 1)
    key = ring.keys.index(slot).load(step.type.layout) if shape.scattered else origin + step
    if shape.masked:  # under way during the product
        entries = load_entries(inputs.mask, seq, rows.token, rows.head, key, (key >= 0) & (key < seq.kv_len))
    scores = multiply_keys(start, leads_of(inputs.k, tile), q, shape, load_k).permute(1, 0)
    if shape.biased:
        scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
    if shape.masked:
        scores = apply_entries(scores, entries, rows.token, rows.head, scoring)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, shape.block_k)
    if shape.scattered:
        scores = hide_outside_band(scores, seq, rows.token, 0, key[None, :], scoring)
    elif (block < whole_first) | (block >= whole_end):
        scores = hide_outside_band(scores, seq, rows.token, origin, step[None, :], scoring)
    return scores


@jit
def _fold(state, scores, start, exchange, v, tile, shape: gl.constexpr, load_v: gl.constexpr):
    level, decay = raise_level(scores, state.level, tile.scale, not shape.biased)
    weights = weights_at(scores, level, not shape.biased)
    exchange.store(weights.to(shape.dtype).permute(1, 0))
    per_column = gl.convert_layout(decay, gl.SliceLayout(0, product_layout(shape.warps)), assert_trivial=True)
    sums = add_values([x * per_column[None, :] for x in state.sums], start + shape.v_start, leads_of(v, tile), exchange, shape, load_v)
    return State(sums, level, state.totals * decay[:, None] + weights)


@jit
def _store(state, tile, seqs, grid, output, shape: gl.constexpr):
    sums, places = (), ()
    for i in gl.static_range(len(state.sums)):
        sums += (as_rows(state.sums[i], shape),)
        places += (32 * shape.warps * i + _range_along(sums[i], 1),)
    number = _range_along(sums[0], 0)
    peak = gl.convert_layout(natural_peak(state.level, tile.scale, not shape.biased), number.type.layout)
    total = gl.convert_layout(gl.sum(state.totals, 1), number.type.layout)
    store_rows(sums, places, peak, total, True, tile, rows_of(tile, seqs, grid, number), seqs, output, shape.v.dim)


@jit
def attend(
    q, k, v, seqs, scoring, mask, selection, output, grid,
    shape: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    layout: gl.constexpr = product_layout(shape.warps)
    in_turn: gl.constexpr = gl.BlockedLayout([1], [32], [shape.warps], [0])
    sequence = gl.arange(0, MAX_BALANCED, in_turn)
    tile = find_row_tile(seqs, scoring, k.scales, output.partials, grid, sequence, shape.block_q, shape.block_k, shape.overlaps)
    block, end = blocks_to_visit(tile, selection, scoring, shape.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if shape.gathered else None
    inputs, ring = Inputs(k, v, scoring, mask, key_list), make_ring(shape)
    q_units = _load_queries(q, tile, seqs, grid, shape)
    _fill_ring(ring, inputs, tile, block, end, shape)
    queries = gl.allocate_shared_memory(shape.dtype, [len(q_units), shape.block_q, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))
    for i in gl.static_range(len(q_units)):
        queries.index(i).store(q_units[i].to(shape.dtype))
    exchange = gl.allocate_shared_memory(shape.dtype, [shape.block_k, shape.block_q], gl.SwizzledSharedLayout(8, 64 // shape.block_q, shape.block_q // 8, [1, 0]))

    totals = gl.full([shape.block_k, shape.block_q], 0, gl.float32, layout).permute(1, 0)
    rows = rows_of(tile, seqs, grid, _range_along(totals, 0))
    sums = (gl.full([32 * shape.warps, shape.block_q], 0, gl.float32, layout),) * ((shape.v.dim - 1) // (32 * shape.warps) + 1)
    state, slot = State(sums, no_keys_yet(gl.zeros_like(rows.token, dtype=gl.float32)), totals), gl.to_tensor(0)
    while block < end:
        ahead, free = block + shape.stages - 1, gl.where(slot == 0, shape.stages, slot) - 1
        look_up(ring, free, inputs, tile, ahead, end, shape)
        await_copies(shape.stages - 2)
        start_copies(ring, free, ahead < end, shape)
        start = slot_start(ring, slot, shape)
        scores = _logits(totals, ring, slot, start, queries, inputs, tile, rows, block, shape, load_k)
        state = _fold(state, scores, start, exchange, v, tile, shape, load_v)
        block, slot = block + 1, gl.where(slot == shape.stages - 1, 0, slot + 1)
        if shape.masked and not shape.gathered:  # a hidden block is the sign to look for more
            if gl.max(gl.max(scores, 1), 0) == float("-inf"):
                lane = gl.arange(0, 256 * shape.warps, in_turn)
                hidden = hidden_blocks(mask, tile, seqs.group, block, end, lane, shape.block_k)
                if hidden > 0:
                    await_copies(0)
                    block, slot = block + hidden, slot * 0
                    _fill_ring(ring, inputs, tile, block, end, shape)
    admit_next_kernel(shape.overlaps)
    _store(state, tile, seqs, grid, output, shape)
