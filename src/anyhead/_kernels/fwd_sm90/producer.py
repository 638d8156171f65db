"""The warp that walks the schedule, loads each step's blocks, and writes its order."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.sequences import Sequence, clamp, visible_keys, whole_blocks
from anyhead._kernels.common.sm90.pipeline import await_release, open_slot
from anyhead._kernels.fwd_sm90.tiles import (
    STREAM_K_HEAD,
    STREAM_K_TAIL,
    WHOLE_TILES,
    is_scheduled_from_memory,
    last_token_of,
    next_block,
    next_whole_tile,
    piece_at,
    reset_tile_counter,
    tile_at,
)
from anyhead._kernels.fwd_sm90.work_descriptor import (
    AT_WINDOW_EDGE,
    DONE,
    FIRST,
    MASKED,
    NO_FIXUP,
    PAST_END,
    PROMOTE,
    Tile,
    blank_descriptor,
    for_step,
    for_tile,
)
from anyhead._runtime.gluon import gl, jit, mbarrier, tma_load


class Sources(NamedTuple):
    """A descriptor for each chunk."""

    q: Value
    k: Value
    v: Value
    mask: Value


class Stream(NamedTuple):
    step: Value
    visits: Value  # tiles so far
    next_v: Value  # the origin of the V that the next step takes
    q_read: Value  # the last step that read each of the last two tiles' Q


@jit
def load_chunks(descriptors, origin, head: gl.constexpr, buffers, index, full):
    for i in gl.static_range(len(descriptors)):
        tma_load(descriptors[i], origin + (head.edges[i],), full, buffers[i].index(index))


@jit
def _start_step(sources, smem, step, descriptor, flags, keys, values, traits: gl.constexpr):
    """Loads K and V, and counts on Q and the mask where the flags say so."""
    stage = open_slot(smem, step, descriptor)
    full = smem.full.index(stage)
    usual: gl.constexpr = 2 * traits.block_k * (traits.k.edges[-1] + traits.v.edges[-1])
    q_bytes: gl.constexpr = 2 * 64 * traits.warpgroups * traits.k.edges[-1]
    for masked in gl.static_range(1 + len(sources.mask)):  # the instruction takes only a constant
        for first in gl.static_range(2):
            mbarrier.expect(
                full,
                usual
                + first * q_bytes
                + (traits.warpgroups * sources.mask[0].block_type.nbytes if masked else 0),
                flags & (FIRST + MASKED * len(sources.mask)) == first * FIRST + masked * MASKED,
            )
    load_chunks(sources.k, keys, gl.constexpr(traits.k), smem.k, stage, full)
    load_chunks(sources.v, values, gl.constexpr(traits.v), smem.v, stage, full)
    return stage


@jit
def block_origin(seq, kv_head, block, first_block, block_k: gl.constexpr):
    """Clipped to the sequence, as `descriptors.for_keys` describes. Key 0 stands in for an empty one."""
    keys = gl.minimum(gl.maximum(seq.kv_len - block * block_k, 1), block_k)
    first = gl.where(seq.kv_len > 0, seq.kv_start + (block - first_block) * block_k, 0)
    return seq.index, kv_head, first + keys, block_k - keys


@jit
def _load_mask(sources, smem, stage, mask, tile, block, traits: gl.constexpr):
    plane = (tile.seq.index % mask.batches, tile.head % mask.heads)
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = plane + (tile.first_token + 64 * i, block * traits.block_k)
        tma_load(
            sources.mask[0], origin, smem.full.index(stage), smem.mask[0].index(stage * traits.warpgroups + i)
        )


@jit
def _load_queries(sources, smem, stage, tile, visits, pack_bits, traits: gl.constexpr):
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = (tile.batch, tile.seq.q_start + tile.first_token + (64 * i >> pack_bits), tile.head)
        buffer = (visits & traits.q_stages - 1) * traits.warpgroups + i
        load_chunks(sources.q, origin, gl.constexpr(traits.k), smem.q, buffer, smem.full.index(stage))


@jit
def _load_tile(stream, sources, smem, work, tile, block, end, traits: gl.constexpr):
    step, visits, values, q_read = stream
    block, masked = next_block(work.mask, tile, block, end, traits)
    # A tile that sees nothing still needs its results, so it gets one block with no keys.
    seq = Sequence(*tile.seq[:4], gl.where(block < end, tile.seq.kv_len, 0), tile.seq.offset)  # type: ignore[call-arg]
    end = gl.maximum(end, block + 1)
    last_token = last_token_of(seq, tile.first_token, work.schedule, traits)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, last_token, work.scoring, traits.block_k)
    sees_the_end = visible_keys(seq, tile.first_token, work.scoring)[1] == seq.kv_len
    descriptor, kv_head, first_step = for_tile(Tile(seq, *tile[1:])), tile.head // work.seqs.group, step
    # Sums that are taken over hold earlier blocks only. More than a stretch of them is parked at once.
    carried = gl.where(tile.fixup_in != NO_FIXUP, gl.minimum(block, traits.promote_every), 0)
    if step == 0:
        pdl_wait(True)
    while block < end:
        past_end = clamp((block + 1) * traits.block_k - seq.kv_len, 0, traits.block_k)
        partial = (block < whole_first) | (block >= whole_end) & ~sees_the_end
        flags = (
            (step == first_step) * FIRST + partial * AT_WINDOW_EDGE + masked * MASKED + past_end * PAST_END
        )
        if traits.promote_every > 0:
            summed = carried + step - first_step
            flags += ((summed > 0) & (summed % traits.promote_every == 0)) * PROMOTE
        keys = block_origin(seq, kv_head, block, work.segment.first, traits.block_k)
        descriptor = for_step(descriptor, flags, block)
        stage = _start_step(sources, smem, step, descriptor, flags, keys, values, traits)
        if len(sources.mask) > 0:
            if masked:
                _load_mask(sources, smem, stage, work.mask, tile, block, traits)
        if step == first_step:
            await_release(smem, q_read[-traits.q_stages], step)
            _load_queries(sources, smem, stage, tile, visits, work.schedule.pack_bits, traits)
        step, values = step + 1, keys
        block, masked = next_block(work.mask, tile, block + 1, end, traits)
    return Stream(step, visits + 1, values, (q_read[1], step - 1))


@jit
def produce(sources, smem, work, traits: gl.constexpr):
    """No warp touches memory until this one has waited for the kernels before."""
    zero = gl.to_tensor(0)
    any_key = (zero, zero, zero + 1, zero + traits.block_k - 1)  # for the first step's V and the last one's K
    stream = Stream(zero, zero, any_key, (zero - traits.stages,) * 2)
    schedule, index = work.schedule, gl.program_id(0)
    phase = gl.where(schedule.share > 0, STREAM_K_HEAD, WHOLE_TILES)
    last_phase = gl.where(schedule.share > 0, STREAM_K_TAIL, WHOLE_TILES)
    pdl_launch_dependents(True)
    if traits.masked or is_scheduled_from_memory(work):
        pdl_wait(True)
        reset_tile_counter(schedule)
    while phase <= last_phase:
        piece = piece_at(schedule, phase, index)
        if piece.first_part < piece.end_part:
            tile, block, end = tile_at(work, piece, traits)
            if tile.first_token < tile.seq.q_len:
                stream = _load_tile(stream, sources, smem, work, tile, block, end, traits)
        if phase == WHOLE_TILES:
            index = next_whole_tile(schedule, index)
        phase += (phase != WHOLE_TILES) | (index >= schedule.whole_tiles)
    descriptor = for_step(blank_descriptor(1), zero + DONE, zero)
    _start_step(sources, smem, stream.step, descriptor, zero + DONE, any_key, stream.next_v, traits)
