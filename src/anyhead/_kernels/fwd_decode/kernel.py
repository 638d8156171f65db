"""Attention for one tile of few rows, whose cache is quantised, paged, selected or masked.

Warp roles
    All warps do alike. They share a block's keys for Q·K. For P·V they keep those keys, if the accumulator is
    small (`warp_splits`), and else share V's columns. Warp splits may also belong to neighbouring KV heads.
    Each thread decodes from shared memory just the operands that the tensor cores want from it.

Buffers
    each stage  a block of K as it is stored; V's, unless that lies within K; the rows' addresses;
                their keys, if they are scattered
    one each    Q; P, without warp splits

Who waits for whom
    The warps meet when K has arrived, and again for a V of its own. Each meeting frees the previous stage's
    copy of that operand, and the first publishes the addresses. Triton puts a barrier after P's store.
    Where TMA brings the rows, each warp waits for the stage's barrier in place of those two meetings, and
    warp splits meet once to free the previous stage.
"""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value, columns, max_offset_for
from anyhead._kernels.common.block_range import is_at_edge, narrowed
from anyhead._kernels.common.block_summary import EMPTY, kinds_of
from anyhead._kernels.common.kv_cache import find_key_list
from anyhead._kernels.common.lanes import lane_layout, lanes
from anyhead._kernels.common.layouts import range_along
from anyhead._kernels.common.mask_scan import next_visible, scan_mask
from anyhead._kernels.common.pack_gqa import (
    Rows,
    blocks_to_visit,
    find_packed_tile,
    query_rows,
    rows_of,
    store_rows,
)
from anyhead._kernels.common.page_tables import tables_of, without_missing_keys
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.pipeline.cp_async import RowLayout, await_own_copies, stage_after, stage_before
from anyhead._kernels.common.scheduler.split_kv import MAX_BALANCED
from anyhead._kernels.common.score_options import Coords, already_read, apply_score_options, load_entries
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    probabilities,
    row_max_at,
    update_row_max,
)
from anyhead._kernels.common.staged_rows import key_of
from anyhead._kernels.fwd_decode.loads import advance, allocate_storage, fill, look_up, staged_at
from anyhead._kernels.fwd_decode.mma import (
    add_pv,
    as_rows,
    multiply_qk,
    operand_buffers,
    own_head,
    product_layout,
    store_queries,
)
from anyhead._kernels.fwd_decode.tma_loads import (
    await_block,
    fill_stages,
    find_block,
    load_block,
    prepare_stages,
)
from anyhead._kernels.fwd_decode.warp_splits import (
    add_own_pv,
    by_warp,
    combine_warps,
    per_column,
    split_layout,
)
from anyhead._runtime.gluon import barrier, gl, jit


@dataclass(frozen=True)
class FwdDecodeTraits:
    k: RowLayout
    v: RowLayout
    dtype: gl.dtype
    block_q: int
    block_k: int
    warps: int
    stages: int
    v_start: int  # within a stage
    stage_bytes: int
    pipeline_bytes: int
    v_in_k: bool
    gathered: bool
    scattered: bool  # each key's rows are looked up: it is gathered, or paged and not loaded by TMA
    run: int  # keys that TMA brings at a time; 0 if the threads copy the rows
    tables: tuple[int, ...]  # that TMA's loads follow
    pdl: bool
    biased: bool  # the mask aside
    masked: bool
    warp_splits: bool
    heads: int  # of K and V, whose rows lie side by side in a stage. Only warp splits can have several
    two_levels: bool  # each block's P·V starts from zero, and is then added with rounding


class DecodeInputs(NamedTuple):
    q: Value  # these two are in shared memory
    p: Value
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value
    lacks_pages: Value


class DecodeState(NamedTuple):
    acc_o: Value
    row_max: Value
    row_sums: Value  # a part for each place in a block
    block: Value  # the next one, and its stage
    stage: Value


@jit
def _no_scores(traits: gl.constexpr):
    keys: gl.constexpr = traits.block_k * traits.heads
    return gl.full([keys, traits.block_q], 0, gl.float32, product_layout(traits.warps)).permute(1, 0)


@jit
def _rows_of(tile, seqs, grid, number, own_head, traits: gl.constexpr):
    """For one of the CTA's heads. The tile counts those as one."""
    token, head, ok = rows_of(tile, seqs, grid, number)
    return Rows(token, head + (tile.kv_head * (traits.heads - 1) + own_head) * seqs.group, ok)


@jit
def _load_queries(q, tile, seqs, grid, traits: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [traits.warps, 1], [1, 0])
    number = gl.arange(0, traits.heads * traits.block_q, gl.SliceLayout(1, layout))
    rows = _rows_of(tile, seqs, grid, number % traits.block_q, number // traits.block_q, traits)
    starts, units = query_rows(q, tile, rows)[:, None], ()
    for first in gl.static_range(0, gl.constexpr(traits.k.dim), 32):
        column = first + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
        units += (
            gl.load(starts + columns(q, column), rows.ok[:, None] & (column < traits.k.dim), other=0.0),
        )
    return units


@jit
def _coords(state, smem, tile, rows, traits: gl.constexpr):
    step = key_of(range_along(_no_scores(traits), 1), traits.heads)
    if traits.scattered:
        key = smem.keys.index(state.stage).load(step.type.layout)
        return Coords(tile.seq, rows.token, rows.head, key, state.block * 0, key[None, :], state.block * 0)
    else:
        origin = state.block * traits.block_k
        return Coords(tile.seq, rows.token, rows.head, origin + step, origin, step[None, :], origin)


@jit
def _step(
    state, smem, inputs, tile, rows, blocks, entries,
    masked: gl.constexpr, traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    """The state with one more block folded in."""
    acc_o, row_max, row_sums, block, stage = state
    fused: gl.constexpr = not (traits.biased or masked)
    at = _coords(state, smem, tile, rows, traits)
    ahead, end = block + traits.stages - 1, blocks.end
    if traits.run > 0:
        found = find_block(inputs, tile, ahead, traits)
        if traits.warp_splits:
            barrier()
            load_block(smem.pipeline, stage_before(stage, traits.stages), inputs, found, ahead < end, traits)
        start = await_block(smem.pipeline, stage, inputs, tile, block, blocks, traits)
    else:
        look_up(smem, stage_before(stage, traits.stages), inputs, tile, ahead, end, traits)
        start = advance(smem, stage, ahead < end, 0, traits)
    k = staged_at(start, smem, stage, inputs.k, tile, 0)
    scores = multiply_qk(k, inputs.q, traits, load_k).permute(1, 0)
    scores = apply_score_options(
        scores, tile.scale, inputs.scoring, at, not fused,
        entries, masked, already_read, traits.scattered or is_at_edge(blocks, block),
    )  # fmt: skip
    if len(traits.tables) > 0 and inputs.lacks_pages:
        scores = without_missing_keys(scores, tables_of((inputs.k, inputs.v), traits), at.seq, at.key)
    if traits.warp_splits:
        scores = by_warp(scores, traits.warps)
    row_max, rescale = update_row_max(scores, row_max, tile.scale, fused, max_offset_for(traits.dtype))
    p = probabilities(scores, row_max, fused)
    if traits.warp_splits:
        factors = per_column(rescale, traits)
    else:
        inputs.p.store(p.to(traits.dtype).permute(1, 0))  # each warp needs all of it
        layout: gl.constexpr = gl.SliceLayout(0, product_layout(traits.warps))
        factors = gl.convert_layout(rescale, layout, assert_trivial=True)[None, :]
        if traits.run > 0:  # the warps have met for the row max, so all have left the previous stage
            load_block(smem.pipeline, stage_before(stage, traits.stages), inputs, found, ahead < end, traits)
    if traits.run > 0:
        start += traits.v_start
    elif not traits.v_in_k:
        start = advance(smem, stage, ahead < end, 1, traits)
    acc_o, updated = [chunk * factors for chunk in acc_o], ()
    begun = [gl.zeros_like(chunk) for chunk in acc_o] if traits.two_levels else acc_o
    v = staged_at(start, smem, stage, inputs.v, tile, 1)
    if traits.warp_splits:
        added = add_own_pv(begun, v, p, traits, load_v)
    else:
        added = add_pv(begun, v, inputs.p, traits, load_v)
    for i in gl.static_range(len(acc_o)):
        updated += (acc_o[i] + added[i] if traits.two_levels else added[i],)
    stage = stage_after(stage, traits.stages)
    return DecodeState(updated, row_max, row_sums * rescale[:, None] + p, block + 1, stage)


@jit
def _past_empty_blocks(state, smem, inputs, tile, group, blocks, traits: gl.constexpr):
    block = next_visible(inputs.mask, tile, group, state.block + 1, blocks, traits.block_k, traits.warps)
    await_own_copies(0)
    fill(smem, inputs, tile, block, blocks.end, traits)
    return DecodeState(state.acc_o, state.row_max, state.row_sums, block, block * 0)


@jit
def _store(state, max_score, tile, seqs, grid, output, traits: gl.constexpr):
    row_sum, places = gl.sum(state.row_sums, 1), ()
    if traits.warp_splits:
        acc_o, max_score, row_sum = combine_warps(state.acc_o, max_score, row_sum, traits)
    else:
        acc_o = [as_rows(chunk, traits) for chunk in state.acc_o]
    for i in gl.static_range(len(acc_o)):
        places += (acc_o[i].shape[1] * i + range_along(acc_o[i], 1),)
    number = range_along(acc_o[0], 0)
    max_score, row_sum = [gl.convert_layout(x, number.type.layout) for x in (max_score, row_sum)]
    rows = _rows_of(tile, seqs, grid, number % traits.block_q, number // traits.block_q, traits)
    store_rows(acc_o, places, max_score, row_sum, True, tile, rows, seqs, output, traits.v.dim)


@jit
def _no_blocks_yet(first, traits: gl.constexpr):
    if traits.warp_splits:
        row_sums = by_warp(_no_scores(traits), traits.warps)
        chunk = gl.full([traits.warps, 32, traits.block_q], 0, gl.float32, split_layout(traits.warps))
    else:
        row_sums = _no_scores(traits)
        chunk = gl.full([32 * traits.warps, traits.block_q], 0, gl.float32, product_layout(traits.warps))
    row_max = init_row_max(gl.zeros_like(range_along(row_sums, 0), dtype=gl.float32))
    return DecodeState(
        (chunk,) * ((traits.v.dim - 1) // chunk.shape[-2] + 1), row_max, row_sums, first, first * 0
    )


@jit
def fwd_decode(
    k_rows, v_rows, q, k, v, seqs, scoring, mask, selection, output, grid,
    traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    """`k_rows` and `v_rows` are for `tma_rows`, which finds them by their places."""
    smem = allocate_storage(k, v, seqs, grid.tiles.heads, traits)
    if traits.run > 0:
        prepare_stages(smem.pipeline, traits)
    sequence, lane = gl.arange(0, MAX_BALANCED, lane_layout(traits.warps)), lanes(traits.warps)
    tile = find_packed_tile(
        seqs, scoring, k.scales, output, grid, sequence, lane, traits.block_q, traits.block_k, traits.pdl
    )
    if tile.first_token >= tile.seq.q_len:  # a spare CTA must soon make room for the next
        return
    blocks = blocks_to_visit(tile, selection, scoring, traits.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if traits.gathered else None
    queries, p = operand_buffers(traits)
    inputs = DecodeInputs(queries, p, k, v, scoring, mask, key_list, False)
    q_units = _load_queries(q, tile, seqs, grid, traits)
    if traits.run > 0:
        is_lacking = fill_stages(smem.pipeline, inputs, tile, blocks, traits)
        inputs = DecodeInputs(queries, p, k, v, scoring, mask, key_list, is_lacking)
    else:
        fill(smem, inputs, tile, blocks.first, blocks.end, traits)
    for i in gl.static_range(len(q_units)):
        store_queries(inputs.q, i, q_units[i].to(traits.dtype), traits)
    barrier()  # or Triton puts one into the loop
    state = _no_blocks_yet(blocks.first, traits)
    rows = _rows_of(tile, seqs, grid, range_along(_no_scores(traits), 0), own_head(traits), traits)

    first_partial = blocks.first if traits.masked else blocks.end
    if not (traits.masked and traits.gathered):
        if traits.masked:
            at_once: gl.constexpr = 8 if traits.block_q > 16 else 4
            visible, first_partial = scan_mask(
                mask, tile, seqs.group, blocks, traits.block_k, traits.warps, at_once
            )
            # The pipeline already holds the first blocks, so only the second loop can skip those.
            first_partial = gl.where(visible.first > blocks.first, blocks.first, first_partial)
            blocks = narrowed(blocks, blocks.first, visible.end)
        while state.block < first_partial:
            state = _step(state, smem, inputs, tile, rows, blocks, None, False, traits, load_k, load_v)
    max_score = max_logit_of(state.row_max, tile.scale, not traits.biased)
    if traits.masked:  # a second loop, since masking leaves too few registers for the fast one
        state = DecodeState(
            state.acc_o, row_max_at(max_score, None, False, 0.0), state.row_sums, state.block, state.stage
        )
        while state.block < blocks.end:
            at = _coords(state, smem, tile, rows, traits)
            entries = load_entries(mask, at, (at.key >= 0) & (at.key < tile.seq.kv_len))
            is_live = (kinds_of(entries) != EMPTY) & (at.key < tile.seq.kv_len)[None, :]
            if traits.gathered or gl.max(gl.max(is_live.to(gl.int32), 1), 0) > 0:
                state = _step(state, smem, inputs, tile, rows, blocks, entries, True, traits, load_k, load_v)
            else:
                state = _past_empty_blocks(state, smem, inputs, tile, seqs.group, blocks, traits)
        max_score = max_logit_of(state.row_max, None, False)
    await_own_copies(0)
    pdl_launch_dependents(traits.pdl)
    _store(state, max_score, tile, seqs, grid, output, traits)
