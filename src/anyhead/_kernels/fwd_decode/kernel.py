from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.block_summary import EMPTY, kinds_of
from anyhead._kernels.common.kv_cache import blocks_to_visit, find_key_list
from anyhead._kernels.common.mask_scan import next_visible, scan_mask
from anyhead._kernels.common.pack_gqa import find_packed_tile, query_rows, rows_of, store_rows
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.score_options import (
    apply_entries,
    bias,
    columns,
    load_entries,
    mask_window,
)
from anyhead._kernels.common.sequences import whole_blocks
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    max_offset_for,
    probabilities,
    row_max_at,
    update_row_max,
)
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_decode.loads import (
    Stored,
    advance,
    allocate_storage,
    await_copies,
    fill,
    leads_of,
    look_up,
    stage_before,
)
from anyhead._kernels.fwd_decode.mma import (
    add_pv,
    as_rows,
    multiply_qk,
    operand_buffers,
    product_layout,
)
from anyhead._runtime.gluon import gl, jit


@dataclass(frozen=True)
class FwdDecodeTraits:
    k: Stored
    v: Stored
    dtype: gl.dtype
    block_q: int
    block_k: int
    warps: int
    stages: int
    v_start: int  # within a slot of the ring
    stage_bytes: int
    pipeline_bytes: int
    v_in_k: bool
    gathered: bool
    scattered: bool  # gathered or paged
    pdl: bool
    biased: bool  # the mask aside
    masked: bool
    two_levels: bool  # each block is summed by itself


class DecodeInputs(NamedTuple):
    q: Value  # these two are in shared memory
    p: Value
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value


class DecodeState(NamedTuple):
    acc_o: Value
    row_max: Value
    row_sums: Value  # of the weights at each place in a block
    block: Value  # the next one, and its slot in the ring
    stage: Value


@jit
def _range_along(matrix, axis: gl.constexpr):
    return gl.arange(0, matrix.shape[axis], gl.SliceLayout(1 - axis, matrix.type.layout))


@jit
def _load_queries(q, tile, seqs, grid, traits: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [traits.warps, 1], [1, 0])
    rows = rows_of(tile, seqs, grid, gl.arange(0, traits.block_q, gl.SliceLayout(1, layout)))
    starts, units = query_rows(q, tile, rows)[:, None], ()
    for first in gl.static_range(0, gl.constexpr(traits.k.dim), 32):
        column = first + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
        units += (
            gl.load(starts + columns(q, column), rows.ok[:, None] & (column < traits.k.dim), other=0.0),
        )
    return units


@jit
def _with_options(
    scores, key, entries, tile, rows, block, scoring, masked: gl.constexpr, traits: gl.constexpr
):
    seq = tile.seq
    if traits.biased or masked:
        scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
    if masked:
        scores = apply_entries(scores, entries, rows.token, rows.head, scoring)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, traits.block_k)
    if traits.scattered:
        scores = mask_window(scores, seq, rows.token, 0, key[None, :], scoring)
    elif (block < whole_first) | (block >= whole_end):
        step = _range_along(scores, 1)[None, :]
        scores = mask_window(scores, seq, rows.token, block * traits.block_k, step, scoring)
    return scores


@jit
def _keys_at(state, smem, traits: gl.constexpr):
    step = _range_along(state.row_sums, 1)
    return (
        smem.keys.index(state.stage).load(step.type.layout)
        if traits.scattered
        else state.block * traits.block_k + step
    )


@jit
def _step(
    state, smem, inputs, tile, rows, end, entries,
    masked: gl.constexpr, traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    """The state with one more block folded in."""
    acc_o, row_max, row_sums, block, stage = state
    fused: gl.constexpr = not (traits.biased or masked)
    key = _keys_at(state, smem, traits)
    ahead = block + traits.stages - 1
    look_up(smem, stage_before(stage, traits), inputs, tile, ahead, end, traits)
    start = advance(smem, stage, ahead < end, 0, traits)
    scores = multiply_qk(start, leads_of(inputs.k, tile), inputs.q, traits, load_k).permute(1, 0)
    scores = _with_options(scores, key, entries, tile, rows, block, inputs.scoring, masked, traits)
    row_max, rescale = update_row_max(scores, row_max, tile.scale, fused, max_offset_for(traits.dtype))
    p = probabilities(scores, row_max, fused)
    inputs.p.store(p.to(traits.dtype).permute(1, 0))  # each warp needs them all
    if not traits.v_in_k:
        start = advance(smem, stage, ahead < end, 1, traits)
    per_column = gl.convert_layout(
        rescale, gl.SliceLayout(0, product_layout(traits.warps)), assert_trivial=True
    )
    acc_o = [chunk * per_column[None, :] for chunk in acc_o]
    begun = [gl.zeros_like(chunk) for chunk in acc_o] if traits.two_levels else acc_o
    added, updated = add_pv(begun, start, leads_of(inputs.v, tile), inputs.p, traits, load_v), ()
    for i in gl.static_range(len(acc_o)):
        updated += (acc_o[i] + added[i] if traits.two_levels else added[i],)
    stage = gl.where(stage == traits.stages - 1, 0, stage + 1)
    return DecodeState(updated, row_max, row_sums * rescale[:, None] + p, block + 1, stage)


@jit
def _past_hidden_blocks(state, smem, inputs, tile, group, end, traits: gl.constexpr):
    block = next_visible(inputs.mask, tile, group, state.block + 1, end, traits.block_k, traits.warps)
    await_copies(0)
    fill(smem, inputs, tile, block, end, traits)
    return DecodeState(state.acc_o, state.row_max, state.row_sums, block, block * 0)


@jit
def _store(state, max_score, tile, seqs, grid, output, traits: gl.constexpr):
    acc_o, places = [as_rows(chunk, traits) for chunk in state.acc_o], ()
    for i in gl.static_range(len(acc_o)):
        places += (32 * traits.warps * i + _range_along(acc_o[i], 1),)
    number = _range_along(acc_o[0], 0)
    max_score, row_sum = [
        gl.convert_layout(x, number.type.layout) for x in (max_score, gl.sum(state.row_sums, 1))
    ]
    store_rows(
        acc_o,
        places,
        max_score,
        row_sum,
        True,
        tile,
        rows_of(tile, seqs, grid, number),
        seqs,
        output,
        traits.v.dim,
    )


@jit
def _no_blocks_yet(first, traits: gl.constexpr):
    layout: gl.constexpr = product_layout(traits.warps)
    row_sums = gl.full([traits.block_k, traits.block_q], 0, gl.float32, layout).permute(1, 0)
    chunk = gl.full([32 * traits.warps, traits.block_q], 0, gl.float32, layout)
    row_max = init_row_max(gl.zeros_like(_range_along(row_sums, 0), dtype=gl.float32))
    return DecodeState(
        (chunk,) * ((traits.v.dim - 1) // chunk.shape[0] + 1), row_max, row_sums, first, first * 0
    )


@jit
def fwd_decode(
    q, k, v, seqs, scoring, mask, selection, output, grid,
    traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    sequence = gl.arange(0, MAX_BALANCED, gl.BlockedLayout([1], [32], [traits.warps], [0]))
    tile = find_packed_tile(
        seqs, scoring, k.scales, output.partials, grid, sequence, traits.block_q, traits.block_k, traits.pdl
    )
    first, end = blocks_to_visit(tile, selection, scoring, traits.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if traits.gathered else None
    queries, p = operand_buffers(traits)
    inputs = DecodeInputs(queries, p, k, v, scoring, mask, key_list)
    smem = allocate_storage(k, v, seqs, grid.kv_heads, traits)
    q_units = _load_queries(q, tile, seqs, grid, traits)
    fill(smem, inputs, tile, first, end, traits)
    for i in gl.static_range(len(q_units)):
        inputs.q.index(i).store(q_units[i].to(traits.dtype))
    state = _no_blocks_yet(first, traits)
    rows = rows_of(tile, seqs, grid, _range_along(state.row_sums, 0))

    first_partial = first if traits.masked else end
    if not (traits.masked and traits.gathered):
        if traits.masked:
            visible, end, first_partial = scan_mask(
                mask,
                tile,
                seqs.group,
                first,
                end,
                traits.block_k,
                traits.warps,
                8 if traits.block_q > 16 else 4,
            )
            first_partial = gl.where(visible > first, first, first_partial)
        while state.block < first_partial:
            state = _step(state, smem, inputs, tile, rows, end, None, False, traits, load_k, load_v)
    max_score = max_logit_of(state.row_max, tile.scale, not traits.biased)
    if traits.masked:  # a loop of its own, since it is short of registers
        state = DecodeState(
            state.acc_o, row_max_at(max_score, None, False, 0.0), state.row_sums, state.block, state.stage
        )
        while state.block < end:
            key = _keys_at(state, smem, traits)
            entries = load_entries(
                mask, tile.seq, rows.token, rows.head, key, (key >= 0) & (key < tile.seq.kv_len)
            )
            is_live = (kinds_of(entries) != EMPTY) & (key < tile.seq.kv_len)[None, :]
            if traits.gathered or gl.max(gl.max(is_live.to(gl.int32), 1), 0) > 0:
                state = _step(state, smem, inputs, tile, rows, end, entries, True, traits, load_k, load_v)
            else:
                state = _past_hidden_blocks(state, smem, inputs, tile, seqs.group, end, traits)
        max_score = max_logit_of(state.row_max, None, False)
    await_copies(0)
    pdl_launch_dependents(traits.pdl)
    _store(state, max_score, tile, seqs, grid, output, traits)
