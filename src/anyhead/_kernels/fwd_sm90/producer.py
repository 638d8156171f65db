"""The producer, which walks the tiles and their blocks, describes each step and starts its loads."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored, clamp
from anyhead._kernels.common.block_range import (
    BlockRange,
    is_at_edge,
    summary_rows,
    walk_from,
    walk_on,
    without_empty_ends,
)
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL
from anyhead._kernels.common.eight_bits import block_number
from anyhead._kernels.common.lanes import lanes
from anyhead._kernels.common.page_tables import lacks_pages, tables_of
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.persistent import (
    PARTS,
    blocks_of_item,
    first_work,
    has_work,
    next_work,
    reset_tile_counter,
    work_item,
)
from anyhead._kernels.common.scheduler.work_list import first_item, next_item
from anyhead._kernels.common.sequences import Sequence, is_sized_in_memory
from anyhead._kernels.common.sm90.squares import square_kinds, warpgroup_lanes, with_square_kinds
from anyhead._kernels.fwd_sm90.layout import tokens_of
from anyhead._kernels.fwd_sm90.row_steps import (
    begin_rows,
    end_rows,
    start_rows,
    start_runs,
)
from anyhead._kernels.fwd_sm90.row_storage import allocate_row_storage
from anyhead._kernels.fwd_sm90.tiles import listed_tile, scale_with_ks, scheduled_tile
from anyhead._kernels.fwd_sm90.tma_steps import (
    find_block,
    load_mask,
    load_queries,
    no_block,
    no_window,
    start_step,
    window_over,
)
from anyhead._kernels.fwd_sm90.work_descriptor import (
    AT_EDGE,
    DONE,
    FIRST,
    KEY_SCALES,
    LACKS_PAGES,
    MASKED,
    NEGATED,
    NO_FIXUP,
    PAST_END,
    PROMOTE,
    FwdSm90Tile,
    blank_descriptor,
    for_step,
    for_tile,
)
from anyhead._runtime.gluon import gl, jit


class ProducerState(NamedTuple):
    step: Value
    visits: Value  # tiles so far
    next_v: Value  # where TMA finds the V that the next step takes
    q_read: Value  # the last step that read each of the last two tiles' Q


@jit
def _kinds(context, block, traits: gl.constexpr):
    params, tile, end = context
    mask, seq = params.mask, tile.seq
    if traits.by_squares:  # the BlockMask's own kinds spare the summary's launch
        least, most = block * 0 + PARTIAL, block * 0 + EMPTY
        for warpgroup in gl.static_range(gl.constexpr(traits.warpgroups)):
            token = gl.minimum(tile.first_token + tokens_of(warpgroup, params, traits), seq.q_len - 1)
            kind = square_kinds(mask, seq, token, tile.head, block * traits.block_k)
            least, most = gl.minimum(least, kind), gl.maximum(most, kind)
        return gl.where(block < end, gl.where(least == most, most, PARTIAL), EMPTY)
    else:
        row = summary_rows(mask, seq, tile.first_token, tile.head)
        return gl.load(row + block * mask.summary.column_stride, block < end, other=EMPTY)


@jit
def _walk_on(walk, params, tile, end, traits: gl.constexpr):
    return walk_on(walk, _kinds, (params, tile, end), end, anchored(lanes(traits.producer_warps)), traits)


@jit
def _own_blocks(item, tile, blocks, params, traits: gl.constexpr):
    """Stream-K's shares are even only if padding has no part in them."""
    if traits.masked and not traits.by_squares:
        if params.scheduler.stream_k_parts > 0 and item.end_part - item.first_part < PARTS:
            context, lane = (params, tile, blocks.end), anchored(lanes(traits.producer_warps))
            blocks = without_empty_ends(blocks, _kinds, context, lane, traits)
    return blocks_of_item(item, blocks)


@jit
def _with_kinds(descriptor, params, tile, block, traits: gl.constexpr):
    token = tile.first_token + tokens_of(warpgroup_lanes(descriptor, traits.warpgroups), params, traits)
    return with_square_kinds(descriptor, params.mask, tile.seq, token, tile.head, block * traits.block_k)


@jit
def _with_scales(descriptor, params, number, exists):
    quad = gl.arange(0, 32, descriptor.type.layout) - KEY_SCALES
    scales = gl.load(params.scoring.codes.of_keys + 4 * number.to(gl.int64) + (quad & 3), exists, other=1.0)
    return gl.where(quad >= 0, scales.to(gl.int32, bitcast=True), descriptor)


@jit
def _described(tile, seq, kv_head, blocks, params, traits: gl.constexpr):
    """The tile's descriptor, and the flags that all its steps have."""
    flags, scale_bits = 0, 0
    if traits.run == 0 and len(traits.tables) > 0:  # runs tell of their own pages
        flags |= lacks_pages(tables_of(params.caches, traits), seq, blocks, traits.block_k) * LACKS_PAGES
    if traits.k_scaled:
        scale, is_negated = scale_with_ks(params, kv_head, traits)
        flags, scale_bits = flags | is_negated * NEGATED, scale.to(gl.int32, bitcast=True)
    _, batch, head, first_token, source, target, places, _ = tile
    return for_tile(FwdSm90Tile(seq, batch, head, first_token, source, target, places, scale_bits)), flags


@jit
def _load_tile(
    state,
    sources,
    smem,
    rows,
    params,
    tile,
    blocks,
    load_k: gl.constexpr,
    load_v: gl.constexpr,
    traits: gl.constexpr,
):
    step, visits, values, q_read = state
    walk, block = walk_from(blocks.first), blocks.first
    if traits.masked:
        walk = _walk_on(walk, params, tile, blocks.end, traits)
        block = gl.maximum(walk.block, block)
    # A tile that sees nothing still needs its results, so it gets one block with no keys.
    seq = Sequence(*tile.seq[:4], gl.where(block < blocks.end, tile.seq.kv_len, 0), tile.seq.offset)  # type: ignore[call-arg]
    visible_end, end = blocks.end, gl.maximum(blocks.end, block + 1)
    blocks = BlockRange(block, end, blocks.inner_first, gl.where(seq.kv_len == 0, 0, blocks.inner_end))
    kv_head, first_step = tile.head // params.seqs.group, step
    segment = block // max(traits.promote_every, 1)
    descriptor, of_tile = _described(tile, seq, kv_head, blocks, params, traits)
    # An accumulator from a fix-up holds at most the blocks before this one, and they count towards promotion.
    carried = gl.where(tile.fixup_in != NO_FIXUP, gl.minimum(block, traits.promote_every), 0)
    window = no_window(block * 0, traits) if traits.run > 0 else ()
    if traits.eight_bits:
        first_number = block_number(params.scoring.codes, params.seqs, seq, kv_head, 0, traits.block_k)
    if not traits.masked and step == 0:  # a masked call has waited before it read its summary
        pdl_wait(True)
    while block < end:
        masked = walk.is_partial if traits.masked else gl.to_tensor(False)
        past_end = clamp((block + 1) * traits.block_k - seq.kv_len, 0, traits.block_k)
        flags = (
            (step == first_step) * FIRST
            + is_at_edge(blocks, block) * AT_EDGE
            + masked * MASKED
            + past_end * PAST_END
            + of_tile
        )
        if traits.run > 0:
            window = window_over(window, params, seq, block, traits)
            flags += window[-1] * LACKS_PAGES
        if traits.invariant:
            flags += (block // traits.promote_every != segment) * PROMOTE
            segment = block // traits.promote_every
        elif traits.promote_every > 0:
            summed = carried + step - first_step
            is_due = (summed > 0) & (summed % traits.promote_every == 0)
            if traits.eight_bits:  # a short rest is not worth it
                is_due &= 2 * (end - block) > traits.promote_every
            flags += is_due * PROMOTE
        descriptor = for_step(descriptor, flags, block)
        if traits.by_squares and masked:
            descriptor = _with_kinds(descriptor, params, tile, block, traits)
        if traits.raw_run > 0:
            of_q, values = start_runs(
                (visits, q_read), values, sources, smem, rows, params, seq, kv_head, block, step,
                descriptor, flags, load_k, load_v, traits,
            )  # fmt: skip
            visits, q_read = of_q
        elif traits.by_row:
            visits, q_read = start_rows(
                (visits, q_read), sources, smem, rows, params, seq, kv_head, block, step, descriptor,
                load_k, load_v, traits,
            )  # fmt: skip
        else:
            keys, next_values = find_block(window, params, seq, kv_head, block, flags, traits)
            if traits.eight_bits:  # V's blocks go by their numbers
                next_values = (first_number + block,) + next_values[1:]
                descriptor = _with_scales(descriptor, params, next_values[0], seq.kv_len > 0)
            stage, full = start_step(sources, smem, step, descriptor, flags, keys, values, traits)
            if len(sources.mask) > 0:
                if masked:
                    load_mask(sources, smem, stage, full, params.mask, tile, block, traits)
            if step == first_step:
                load_queries(sources, smem, full, params, tile, step, visits, q_read, traits)
            values = next_values
        step += 1
        if traits.masked:
            walk = _walk_on(walk, params, tile, visible_end, traits)
            block = gl.maximum(walk.block, block + 1)
        else:
            block += 1
    if not traits.by_row:
        visits, q_read = visits + 1, (q_read[1], step - 1)
    return ProducerState(step, visits, values, q_read)


@jit
def _load_scheduled(
    state, sources, smem, rows, params, load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr
):
    """It waits for the kernels before as late as it can: just before it first reads global memory."""
    scheduler = params.scheduler
    work = first_work(scheduler)
    pdl_launch_dependents(True)
    reads_early: gl.constexpr = traits.reads_caches or params.scoring.causal is not None
    if reads_early or is_sized_in_memory(params.seqs):
        pdl_wait(True)
    reset_tile_counter(scheduler)
    while has_work(scheduler, work):
        item = work_item(scheduler, work)
        if item.first_part < item.end_part:
            tile, blocks = scheduled_tile(item, params, traits)
            if tile.first_token < tile.seq.q_len:
                if traits.masked and state.step == 0:
                    pdl_wait(True)
                blocks = _own_blocks(item, tile, blocks, params, traits)
                state = _load_tile(state, sources, smem, rows, params, tile, blocks, load_k, load_v, traits)
        work = next_work(scheduler, work)
    return state


@jit
def _load_listed(
    state, sources, smem, rows, params, load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr
):
    pdl_wait(True)
    pdl_launch_dependents(True)  # only now, since `combine_listed` reads the list at once
    cursor = first_item(params.scheduler)
    while cursor.queues_left > 0:
        tile, blocks = listed_tile(cursor.index, params, traits)
        if tile.first_token < tile.seq.q_len:
            state = _load_tile(state, sources, smem, rows, params, tile, blocks, load_k, load_v, traits)
        cursor = next_item(params.scheduler, cursor)
    return state


@jit
def produce(sources, smem, params, load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr):
    zero, rows = gl.to_tensor(0), ()
    if traits.by_row:
        rows = allocate_row_storage(traits)
        dummy = begin_rows(rows, traits)
    else:
        dummy = no_block(zero, traits)
    state = ProducerState(zero, zero, dummy, (zero - traits.stages,) * 2)
    if traits.listed:
        state = _load_listed(state, sources, smem, rows, params, load_k, load_v, traits)
    else:
        state = _load_scheduled(state, sources, smem, rows, params, load_k, load_v, traits)
    descriptor = for_step(blank_descriptor(), zero + DONE, zero)
    if traits.by_row:
        no_keys = Sequence(zero, zero, zero, zero, zero, zero)
        of_q = (state.visits, state.q_read)
        if traits.raw_run > 0:
            of_q = start_runs(
                of_q, state.next_v, sources, smem, rows, params, no_keys, zero, zero, state.step,
                descriptor, zero, load_k, load_v, traits,
            )[0]  # fmt: skip
        else:
            of_q = start_rows(
                of_q,
                sources,
                smem,
                rows,
                params,
                no_keys,
                zero,
                zero,
                state.step,
                descriptor,
                load_k,
                load_v,
                traits,
            )
        end_rows(of_q, sources, smem, rows, params, state.step + 1, load_k, load_v, traits)
    else:
        start_step(sources, smem, state.step, descriptor, zero + DONE, dummy, state.next_v, traits)
