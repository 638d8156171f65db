"""The warp that walks the tile scheduler, loads each step's blocks, and writes its work descriptor."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value, mask_row_of
from anyhead._kernels.common.arithmetic import clamp, given
from anyhead._kernels.common.block_range import BlockRange, is_at_edge, key_blocks, narrowed, next_block
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.pipeline.tma import producer_acquire, producer_await_release, producer_expect
from anyhead._kernels.common.scheduler.persistent import (
    PARTS,
    blocks_of_item,
    first_work,
    has_work,
    next_work,
    reset_tile_counter,
    work_item,
)
from anyhead._kernels.common.scheduler.tiles import find_ranked_query_tile, tile_coords
from anyhead._kernels.common.sequences import Sequence, is_sized_in_memory, visible_keys
from anyhead._kernels.common.sm90.lanes import lanes
from anyhead._kernels.common.sm90.tma_loads import block_origin, clipped_origin, load_chunks
from anyhead._kernels.fwd_sm90.layout import UNBOUNDED, q_buffer
from anyhead._kernels.fwd_sm90.work_descriptor import (
    AT_EDGE,
    DONE,
    FIRST,
    MASKED,
    NO_FIXUP,
    PAST_END,
    PROMOTE,
    FwdSm90Tile,
    blank_descriptor,
    for_step,
    for_tile,
)
from anyhead._runtime.gluon import barrier, gl, jit, tma_load


class Sources(NamedTuple):
    """A TMA descriptor for each chunk."""

    q: Value
    k: Value
    v: Value
    mask: Value


class ProducerState(NamedTuple):
    step: Value
    visits: Value  # tiles so far
    next_v: Value  # the origin of the V that the next step takes
    q_read: Value  # the last step that read each of the last two tiles' Q


@jit
def _last_token(seq, first_token, params, traits: gl.constexpr):
    return gl.minimum(first_token + (64 * traits.warpgroups >> params.pack_bits), seq.q_len) - 1


@jit
def _fixups_of(item, params):
    """Stream-K's are numbered by CTA, those between segments by tile, and split-KV's by split."""
    segment, is_split = params.segment, params.scheduler.splits > 1
    source = gl.where(item.first_part > 0, gl.program_id(0), NO_FIXUP)
    target = gl.where(item.end_part < PARTS, gl.program_id(0) + 1, NO_FIXUP)
    source = gl.where(segment.first > 0, item.tile + 1, source)
    target = gl.where(segment.end < UNBOUNDED, item.tile + 1, target)
    source = gl.where(is_split, gl.where(segment.first > 0, item.split + 1, NO_FIXUP), source)
    return source, gl.where(is_split, item.split + 1, target)


@jit
def _tile_of(item, params, traits: gl.constexpr):
    """The tile, and the range of its blocks. A head's last tiles come first: causal ones are the longest."""
    batch, pack, _, rank = tile_coords(params.grid, item.tile)
    seq, first_row = find_ranked_query_tile(
        params.seqs, batch, rank, params.grid.tiles, 1 << params.pack_bits, lanes(1), 64 * traits.warpgroups
    )
    first_token = first_row >> params.pack_bits
    blocks = key_blocks(
        seq, first_token, _last_token(seq, first_token, params, traits), params.scoring, traits.block_k
    )
    blocks = narrowed(
        blocks, gl.maximum(blocks.first, params.segment.first), gl.minimum(blocks.end, params.segment.end)
    )
    tile = FwdSm90Tile(seq, batch, pack << params.pack_bits, first_token, *_fixups_of(item, params))
    return tile, blocks_of_item(item, blocks)


@jit
def _next_block(mask, tile, block, end, traits: gl.constexpr):
    if traits.masked:
        return next_block(mask, tile.seq, tile.first_token, tile.head, block, end, lanes(1))
    else:
        return block, gl.to_tensor(False)


@jit
def _start_step(sources, smem, step, descriptor, flags, keys, values, traits: gl.constexpr):
    """Loads K and V. The stage's barrier also expects Q and the mask where the flags say so."""
    stage = producer_acquire(smem.pipeline, step)
    smem.descriptors.index(stage).store(descriptor)
    barrier()  # one lane arrives for the whole warp
    usual: gl.constexpr = 2 * traits.block_k * (traits.k.edges[-1] + traits.v.edges[-1])
    q_bytes: gl.constexpr = 2 * 64 * traits.warpgroups * traits.k.edges[-1]
    for masked in gl.static_range(1 + len(sources.mask)):
        for first in gl.static_range(2):
            full = producer_expect(
                smem.pipeline,
                stage,
                usual
                + first * q_bytes
                + (traits.warpgroups * sources.mask[0].block_type.nbytes if masked else 0),
                flags & (FIRST + MASKED * len(sources.mask)) == first * FIRST + masked * MASKED,
            )
    load_chunks(sources.k, keys, gl.constexpr(traits.k), smem.k, stage, full)
    load_chunks(sources.v, values, gl.constexpr(traits.v), smem.v, stage, full)
    return stage, full


@jit
def _load_mask(sources, smem, stage, full, mask, tile, block, traits: gl.constexpr):
    batch_head = (tile.seq.index % mask.batches, tile.head % mask.heads)
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = batch_head + (mask_row_of(mask, tile.seq, tile.first_token) + 64 * i, block * traits.block_k)
        tma_load(sources.mask[0], origin, full, smem.mask[0].index(stage * traits.warpgroups + i))


@jit
def _load_queries(sources, smem, full, tile, visits, pack_bits, traits: gl.constexpr):
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = (tile.batch, tile.seq.q_start + tile.first_token + (64 * i >> pack_bits), tile.head)
        load_chunks(sources.q, origin, gl.constexpr(traits.k), smem.q, q_buffer(visits, i, traits), full)


@jit
def _load_tile(state, sources, smem, params, tile, blocks, traits: gl.constexpr):
    step, visits, values, q_read = state
    block, masked = _next_block(params.mask, tile, blocks.first, blocks.end, traits)
    # A tile that sees nothing still needs its results, so it gets one block with no keys.
    seq = Sequence(*tile.seq[:4], gl.where(block < blocks.end, tile.seq.kv_len, 0), tile.seq.offset)  # type: ignore[call-arg]
    end = gl.maximum(blocks.end, block + 1)
    # PAST_END is cheaper than AT_EDGE, and is enough where the window reaches the sequence's end.
    sees_the_end = visible_keys(seq, tile.first_token, params.scoring)[1] == seq.kv_len
    blocks = BlockRange(block, end, blocks.inner_first, gl.where(sees_the_end, end, blocks.inner_end))
    descriptor, kv_head, first_step = (
        for_tile(FwdSm90Tile(seq, *tile[1:])),
        tile.head // params.seqs.group,
        step,
    )
    # An accumulator from a fix-up holds at most the blocks before this one, and they count towards promotion.
    carried = gl.where(tile.fixup_in != NO_FIXUP, gl.minimum(block, traits.promote_every), 0)
    if step == 0:
        pdl_wait(True)
    while block < end:
        past_end = clamp((block + 1) * traits.block_k - seq.kv_len, 0, traits.block_k)
        flags = (
            (step == first_step) * FIRST
            + is_at_edge(blocks, block) * AT_EDGE
            + masked * MASKED
            + past_end * PAST_END
        )
        if traits.promote_every > 0:
            summed = carried + step - first_step
            flags += ((summed > 0) & (summed % traits.promote_every == 0)) * PROMOTE
        keys = block_origin(seq, kv_head, block, params.segment.first, traits.block_k)
        descriptor = for_step(descriptor, flags, block)
        stage, full = _start_step(sources, smem, step, descriptor, flags, keys, values, traits)
        if len(sources.mask) > 0:
            if masked:
                _load_mask(sources, smem, stage, full, params.mask, tile, block, traits)
        if step == first_step:
            producer_await_release(smem.pipeline, q_read[-traits.q_stages], step)
            _load_queries(sources, smem, full, tile, visits, params.pack_bits, traits)
        step, values = step + 1, keys
        block, masked = _next_block(params.mask, tile, block + 1, end, traits)
    return ProducerState(step, visits + 1, values, (q_read[1], step - 1))


@jit
def produce(sources, smem, params, traits: gl.constexpr):
    """It waits for the kernels before as late as it can: just before it first reads global memory."""
    zero, scheduler = gl.to_tensor(0), params.scheduler
    dummy = clipped_origin(
        zero, zero, zero, zero + 1, traits.block_k
    )  # the first step's V and the last one's K
    state = ProducerState(zero, zero, dummy, (zero - traits.stages,) * 2)
    work = first_work(scheduler)
    pdl_launch_dependents(True)
    reads_early: gl.constexpr = traits.masked or params.scoring.causal is not None
    if reads_early or is_sized_in_memory(params.seqs) | given(scheduler.tile_counter):
        pdl_wait(True)
        reset_tile_counter(scheduler)
    while has_work(scheduler, work):
        item = work_item(scheduler, work)
        if item.first_part < item.end_part:
            tile, blocks = _tile_of(item, params, traits)
            if tile.first_token < tile.seq.q_len:
                state = _load_tile(state, sources, smem, params, tile, blocks, traits)
        work = next_work(scheduler, work)
    descriptor = for_step(blank_descriptor(1), zero + DONE, zero)
    _start_step(sources, smem, state.step, descriptor, zero + DONE, dummy, state.next_v, traits)
