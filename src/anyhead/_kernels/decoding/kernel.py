from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.decoding.products import add_values, as_rows, multiply_keys, product_layout
from anyhead._kernels.decoding.ring import Stored, advance, await_copies, fill, leads_of, look_up, make_ring, slot_before
from anyhead._kernels.gluon import gl, jit
from anyhead._kernels.parts.arithmetic import anchored
from anyhead._kernels.parts.keys import blocks_to_visit, find_key_list
from anyhead._kernels.parts.overlap import admit_next_kernel
from anyhead._kernels.parts.row_tiles import find_row_tile, query_rows, rows_of, store_rows
from anyhead._kernels.parts.scores import apply_entries, bias, columns, hide_outside_band, load_entries
from anyhead._kernels.parts.sequences import whole_blocks
from anyhead._kernels.parts.shares import MAX_BALANCED
from anyhead._kernels.parts.softmax import natural_peak, no_keys_yet, raise_level, weights_at
from anyhead._kernels.parts.survey import next_visible, survey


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
def _logits(like, ring, slot, q, inputs, tile, rows, block, end, unclear, shape: gl.constexpr, load_k: gl.constexpr):
    """And where the block's K lies."""
    seq, scoring, origin, step = tile.seq, inputs.scoring, block * shape.block_k, _range_along(like, 1)
    key = ring.keys.index(slot).load(step.type.layout) if shape.scattered else origin + step
    if shape.masked:  # ahead of the copies, behind which it would wait
        entries = gl.zeros_like(like, dtype=inputs.mask.entries.data.dtype.element_ty)
        if block >= unclear:
            entries = load_entries(inputs.mask, seq, rows.token + anchored(0), rows.head + anchored(0), key, (key >= 0) & (key < seq.kv_len))
    ahead = block + shape.stages - 1
    look_up(ring, slot_before(slot, shape), inputs, tile, ahead, end, shape)
    start = advance(ring, slot, ahead < end, 0, shape)
    scores = multiply_keys(start, leads_of(inputs.k, tile), q, shape, load_k).permute(1, 0)
    if shape.biased:
        scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
    if shape.masked and block >= unclear:
        scores = apply_entries(scores, entries, rows.token, rows.head, scoring)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, shape.block_k)
    if shape.scattered:
        scores = hide_outside_band(scores, seq, rows.token, 0, key[None, :], scoring)
    elif (block < whole_first) | (block >= whole_end):
        scores = hide_outside_band(scores, seq, rows.token, origin, step[None, :], scoring)
    return scores, start


@jit
def _weigh(state, scores, exchange, scale, shape: gl.constexpr):
    """The weights go to shared memory, since each warp needs them all."""
    level, decay = raise_level(scores, state.level, scale, not shape.biased)
    weights = weights_at(scores, level, not shape.biased)
    exchange.store(weights.to(shape.dtype).permute(1, 0))
    per_column = gl.convert_layout(decay, gl.SliceLayout(0, product_layout(shape.warps)), assert_trivial=True)
    return State([x * per_column[None, :] for x in state.sums], level, state.totals * decay[:, None] + weights)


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
    sequence = gl.arange(0, MAX_BALANCED, gl.BlockedLayout([1], [32], [shape.warps], [0]))
    tile = find_row_tile(seqs, scoring, k.scales, output.partials, grid, sequence, shape.block_q, shape.block_k, shape.overlaps)
    block, end = blocks_to_visit(tile, selection, scoring, shape.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if shape.gathered else None
    inputs, ring = Inputs(k, v, scoring, mask, key_list), make_ring(shape)
    q_units = _load_queries(q, tile, seqs, grid, shape)
    fill(ring, inputs, tile, block, end, shape)
    queries = gl.allocate_shared_memory(shape.dtype, [len(q_units), shape.block_q, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))
    for i in gl.static_range(len(q_units)):
        queries.index(i).store(q_units[i].to(shape.dtype))
    exchange = gl.allocate_shared_memory(shape.dtype, [shape.block_k, shape.block_q], gl.SwizzledSharedLayout(8, 64 // shape.block_q, shape.block_q // 8, [1, 0]))

    totals = gl.full([shape.block_k, shape.block_q], 0, gl.float32, layout).permute(1, 0)
    rows = rows_of(tile, seqs, grid, _range_along(totals, 0))
    sums = (gl.full([32 * shape.warps, shape.block_q], 0, gl.float32, layout),) * ((shape.v.dim - 1) // (32 * shape.warps) + 1)
    state, slot = State(sums, no_keys_yet(gl.zeros_like(rows.token, dtype=gl.float32)), totals), gl.to_tensor(0)
    unclear = block
    if shape.masked and not shape.gathered:
        visible, end, unclear = survey(mask, tile, seqs.group, block, end, shape.block_k, shape.warps)
        unclear = gl.where(visible > block, block, unclear)
    while block < end:
        scores, start = _logits(totals, ring, slot, queries, inputs, tile, rows, block, end, unclear, shape, load_k)
        sums, level, totals = _weigh(state, scores, exchange, tile.scale, shape)
        if not shape.v_in_k:
            start = advance(ring, slot, block + shape.stages - 1 < end, 1, shape)
        state = State(add_values(sums, start, leads_of(v, tile), exchange, shape, load_v), level, totals)
        block, slot = block + 1, gl.where(slot == shape.stages - 1, 0, slot + 1)
        if shape.masked and not shape.gathered and block > unclear:
            if gl.max(gl.max(scores, 1), 0) == float("-inf"):  # a hidden block is the sign to look for more
                visible = next_visible(mask, tile, seqs.group, block, end, shape.block_k, shape.warps)
                if visible > block:
                    await_copies(0)
                    block, slot = visible, slot * 0
                    fill(ring, inputs, tile, block, end, shape)
    await_copies(0)
    admit_next_kernel(shape.overlaps)
    _store(state, tile, seqs, grid, output, shape)
