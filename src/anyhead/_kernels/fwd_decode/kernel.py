from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.block_summary import HIDDEN, states_of
from anyhead._kernels.common.kv_cache import blocks_to_visit, find_key_list
from anyhead._kernels.common.mask_scan import next_visible, survey
from anyhead._kernels.common.pack_gqa import find_row_tile, query_rows, rows_of, store_rows
from anyhead._kernels.common.pdl import admit_next_kernel
from anyhead._kernels.common.score_options import (
    apply_entries,
    bias,
    columns,
    hide_outside_band,
    load_entries,
)
from anyhead._kernels.common.sequences import whole_blocks
from anyhead._kernels.common.softmax import (
    level_at,
    lift_for,
    natural_peak,
    no_keys_yet,
    raise_level,
    weights_at,
)
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_decode.loads import (
    Stored,
    advance,
    await_copies,
    fill,
    leads_of,
    look_up,
    make_ring,
    slot_before,
)
from anyhead._kernels.fwd_decode.mma import (
    add_values,
    as_rows,
    multiply_keys,
    operand_buffers,
    product_layout,
)
from anyhead._runtime.gluon import gl, jit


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
    biased: bool  # the mask aside
    masked: bool
    two_levels: bool  # each block is summed by itself


class Inputs(NamedTuple):
    q: Value  # these two are in shared memory
    weights: Value
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value


class State(NamedTuple):
    sums: Value
    level: Value
    totals: Value  # of the weights at each place in a block
    block: Value  # the next one, and its slot in the ring
    slot: Value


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
def _with_options(
    scores, key, entries, tile, rows, block, scoring, masked: gl.constexpr, shape: gl.constexpr
):
    seq = tile.seq
    if shape.biased or masked:
        scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
    if masked:
        scores = apply_entries(scores, entries, rows.token, rows.head, scoring)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, shape.block_k)
    if shape.scattered:
        scores = hide_outside_band(scores, seq, rows.token, 0, key[None, :], scoring)
    elif (block < whole_first) | (block >= whole_end):
        step = _range_along(scores, 1)[None, :]
        scores = hide_outside_band(scores, seq, rows.token, block * shape.block_k, step, scoring)
    return scores


@jit
def _keys_at(state, ring, shape: gl.constexpr):
    step = _range_along(state.totals, 1)
    return (
        ring.keys.index(state.slot).load(step.type.layout)
        if shape.scattered
        else state.block * shape.block_k + step
    )


@jit
def _step(
    state, ring, inputs, tile, rows, end, entries,
    masked: gl.constexpr, shape: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    """The state with one more block folded in."""
    sums, level, totals, block, slot = state
    fused: gl.constexpr = not (shape.biased or masked)
    key = _keys_at(state, ring, shape)
    ahead = block + shape.stages - 1
    look_up(ring, slot_before(slot, shape), inputs, tile, ahead, end, shape)
    start = advance(ring, slot, ahead < end, 0, shape)
    scores = multiply_keys(start, leads_of(inputs.k, tile), inputs.q, shape, load_k).permute(1, 0)
    scores = _with_options(scores, key, entries, tile, rows, block, inputs.scoring, masked, shape)
    level, decay = raise_level(scores, level, tile.scale, fused, lift_for(shape.dtype))
    weights = weights_at(scores, level, fused)
    inputs.weights.store(weights.to(shape.dtype).permute(1, 0))  # each warp needs them all
    if not shape.v_in_k:
        start = advance(ring, slot, ahead < end, 1, shape)
    per_column = gl.convert_layout(decay, gl.SliceLayout(0, product_layout(shape.warps)), assert_trivial=True)
    sums = [chunk * per_column[None, :] for chunk in sums]
    begun = [gl.zeros_like(chunk) for chunk in sums] if shape.two_levels else sums
    added, updated = add_values(begun, start, leads_of(inputs.v, tile), inputs.weights, shape, load_v), ()
    for i in gl.static_range(len(sums)):
        updated += (sums[i] + added[i] if shape.two_levels else added[i],)
    slot = gl.where(slot == shape.stages - 1, 0, slot + 1)
    return State(updated, level, totals * decay[:, None] + weights, block + 1, slot)


@jit
def _past_hidden_blocks(state, ring, inputs, tile, group, end, shape: gl.constexpr):
    block = next_visible(inputs.mask, tile, group, state.block + 1, end, shape.block_k, shape.warps)
    await_copies(0)
    fill(ring, inputs, tile, block, end, shape)
    return State(state.sums, state.level, state.totals, block, block * 0)


@jit
def _store(state, peak, tile, seqs, grid, output, shape: gl.constexpr):
    sums, places = [as_rows(chunk, shape) for chunk in state.sums], ()
    for i in gl.static_range(len(sums)):
        places += (32 * shape.warps * i + _range_along(sums[i], 1),)
    number = _range_along(sums[0], 0)
    peak, total = [gl.convert_layout(x, number.type.layout) for x in (peak, gl.sum(state.totals, 1))]
    store_rows(
        sums, places, peak, total, True, tile, rows_of(tile, seqs, grid, number), seqs, output, shape.v.dim
    )


@jit
def _no_blocks_yet(first, shape: gl.constexpr):
    layout: gl.constexpr = product_layout(shape.warps)
    totals = gl.full([shape.block_k, shape.block_q], 0, gl.float32, layout).permute(1, 0)
    chunk = gl.full([32 * shape.warps, shape.block_q], 0, gl.float32, layout)
    level = no_keys_yet(gl.zeros_like(_range_along(totals, 0), dtype=gl.float32))
    return State((chunk,) * ((shape.v.dim - 1) // chunk.shape[0] + 1), level, totals, first, first * 0)


@jit
def attend(
    q, k, v, seqs, scoring, mask, selection, output, grid,
    shape: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    sequence = gl.arange(0, MAX_BALANCED, gl.BlockedLayout([1], [32], [shape.warps], [0]))
    tile = find_row_tile(
        seqs, scoring, k.scales, output.partials, grid, sequence, shape.block_q, shape.block_k, shape.overlaps
    )
    first, end = blocks_to_visit(tile, selection, scoring, shape.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if shape.gathered else None
    queries, weights = operand_buffers(shape)
    inputs = Inputs(queries, weights, k, v, scoring, mask, key_list)
    ring = make_ring(k, v, seqs, grid.kv_heads, shape)
    q_units = _load_queries(q, tile, seqs, grid, shape)
    fill(ring, inputs, tile, first, end, shape)
    for i in gl.static_range(len(q_units)):
        inputs.q.index(i).store(q_units[i].to(shape.dtype))
    state = _no_blocks_yet(first, shape)
    rows = rows_of(tile, seqs, grid, _range_along(state.totals, 0))

    unclear = first if shape.masked else end
    if not (shape.masked and shape.gathered):
        if shape.masked:
            visible, end, unclear = survey(
                mask, tile, seqs.group, first, end, shape.block_k, shape.warps, 8 if shape.block_q > 16 else 4
            )
            unclear = gl.where(visible > first, first, unclear)
        while state.block < unclear:
            state = _step(state, ring, inputs, tile, rows, end, None, False, shape, load_k, load_v)
    peak = natural_peak(state.level, tile.scale, not shape.biased)
    if shape.masked:  # a loop of its own, since it is short of registers
        state = State(state.sums, level_at(peak, None, False, 0.0), state.totals, state.block, state.slot)
        while state.block < end:
            key = _keys_at(state, ring, shape)
            entries = load_entries(
                mask, tile.seq, rows.token, rows.head, key, (key >= 0) & (key < tile.seq.kv_len)
            )
            is_live = (states_of(entries) != HIDDEN) & (key < tile.seq.kv_len)[None, :]
            if shape.gathered or gl.max(gl.max(is_live.to(gl.int32), 1), 0) > 0:
                state = _step(state, ring, inputs, tile, rows, end, entries, True, shape, load_k, load_v)
            else:
                state = _past_hidden_blocks(state, ring, inputs, tile, seqs.group, end, shape)
        peak = natural_peak(state.level, None, False)
    await_copies(0)
    admit_next_kernel(shape.overlaps)
    _store(state, peak, tile, seqs, grid, output, shape)
