"""The warp that walks the schedule, loads each step's blocks, and writes its order."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.pdl import admit_next_kernel, await_earlier_kernels
from anyhead._kernels.common.sequences import Sequence, clamp, visible_keys, whole_blocks
from anyhead._kernels.common.sm90.pipeline import await_release, open_slot
from anyhead._kernels.fwd_sm90.tiles import (
    DEALT,
    SHARED_END,
    SHARED_START,
    is_scheduled_from_memory,
    last_token_of,
    next_block,
    next_dealt,
    open_tickets,
    piece_at,
    tile_at,
)
from anyhead._kernels.fwd_sm90.work_descriptor import (
    DONE,
    FIRST,
    MASKED,
    PARK,
    PARTIAL,
    PAST_END,
    WHOLE,
    Tile,
    blank_order,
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
def load_chunks(descriptors, origin, head: gl.constexpr, buffers, index, filled):
    for i in gl.static_range(len(descriptors)):
        tma_load(descriptors[i], origin + (head.edges[i],), filled, buffers[i].index(index))


@jit
def _start_step(sources, ring, step, order, flags, keys, values, shape: gl.constexpr):
    """Loads K and V, and counts on Q and the mask where the flags say so."""
    slot = open_slot(ring, step, order)
    filled = ring.filled.index(slot)
    usual: gl.constexpr = 2 * shape.block_k * (shape.k.edges[-1] + shape.v.edges[-1])
    q_bytes: gl.constexpr = 2 * 64 * shape.warpgroups * shape.k.edges[-1]
    for masked in gl.static_range(1 + len(sources.mask)):  # the instruction takes only a constant
        for first in gl.static_range(2):
            mbarrier.expect(
                filled,
                usual
                + first * q_bytes
                + (shape.warpgroups * sources.mask[0].block_type.nbytes if masked else 0),
                flags & (FIRST + MASKED * len(sources.mask)) == first * FIRST + masked * MASKED,
            )
    load_chunks(sources.k, keys, gl.constexpr(shape.k), ring.k, slot, filled)
    load_chunks(sources.v, values, gl.constexpr(shape.v), ring.v, slot, filled)
    return slot


@jit
def block_origin(seq, kv_head, block, first_block, block_k: gl.constexpr):
    """Clipped to the sequence, as `descriptors.for_keys` describes. Key 0 stands in for an empty one."""
    keys = gl.minimum(gl.maximum(seq.kv_len - block * block_k, 1), block_k)
    first = gl.where(seq.kv_len > 0, seq.kv_start + (block - first_block) * block_k, 0)
    return seq.index, kv_head, first + keys, block_k - keys


@jit
def _load_mask(sources, ring, slot, mask, tile, block, shape: gl.constexpr):
    plane = (tile.seq.index % mask.batches, tile.head % mask.heads)
    for i in gl.static_range(gl.constexpr(shape.warpgroups)):
        origin = plane + (tile.first_token + 64 * i, block * shape.block_k)
        tma_load(
            sources.mask[0], origin, ring.filled.index(slot), ring.mask[0].index(slot * shape.warpgroups + i)
        )


@jit
def _load_queries(sources, ring, slot, tile, visits, pack_bits, shape: gl.constexpr):
    for i in gl.static_range(gl.constexpr(shape.warpgroups)):
        origin = (tile.batch, tile.seq.q_start + tile.first_token + (64 * i >> pack_bits), tile.head)
        buffer = (visits & shape.q_stages - 1) * shape.warpgroups + i
        load_chunks(sources.q, origin, gl.constexpr(shape.k), ring.q, buffer, ring.filled.index(slot))


@jit
def _load_tile(stream, sources, ring, work, tile, block, end, shape: gl.constexpr):
    step, visits, values, q_read = stream
    block, masked = next_block(work.mask, tile, block, end, shape)
    # A tile that sees nothing still needs its results, so it gets one block with no keys.
    seq = Sequence(*tile.seq[:4], gl.where(block < end, tile.seq.kv_len, 0), tile.seq.offset)  # type: ignore[call-arg]
    end = gl.maximum(end, block + 1)
    last_token = last_token_of(seq, tile.first_token, work.schedule, shape)
    whole_first, whole_end = whole_blocks(seq, tile.first_token, last_token, work.scoring, shape.block_k)
    sees_the_end = visible_keys(seq, tile.first_token, work.scoring)[1] == seq.kv_len
    order, kv_head, first_step = for_tile(Tile(seq, *tile[1:])), tile.head // work.seqs.group, step
    # Sums that are taken over hold earlier blocks only. More than a stretch of them is parked at once.
    taken_over = gl.where(tile.takes_over != WHOLE, gl.minimum(block, shape.stretch), 0)
    if step == 0:
        await_earlier_kernels(True)
    while block < end:
        past_end = clamp((block + 1) * shape.block_k - seq.kv_len, 0, shape.block_k)
        partial = (block < whole_first) | (block >= whole_end) & ~sees_the_end
        flags = (step == first_step) * FIRST + partial * PARTIAL + masked * MASKED + past_end * PAST_END
        if shape.stretch > 0:
            summed = taken_over + step - first_step
            flags += ((summed > 0) & (summed % shape.stretch == 0)) * PARK
        keys = block_origin(seq, kv_head, block, work.segment.first, shape.block_k)
        order = for_step(order, flags, block)
        slot = _start_step(sources, ring, step, order, flags, keys, values, shape)
        if len(sources.mask) > 0:
            if masked:
                _load_mask(sources, ring, slot, work.mask, tile, block, shape)
        if step == first_step:
            await_release(ring, q_read[-shape.q_stages], step)
            _load_queries(sources, ring, slot, tile, visits, work.schedule.pack_bits, shape)
        step, values = step + 1, keys
        block, masked = next_block(work.mask, tile, block + 1, end, shape)
    return Stream(step, visits + 1, values, (q_read[1], step - 1))


@jit
def produce(sources, ring, work, shape: gl.constexpr):
    """No warp touches memory until this one has waited for the kernels before."""
    zero = gl.to_tensor(0)
    any_key = (zero, zero, zero + 1, zero + shape.block_k - 1)  # for the first step's V and the last one's K
    stream = Stream(zero, zero, any_key, (zero - shape.stages,) * 2)
    schedule, index = work.schedule, gl.program_id(0)
    stage = gl.where(schedule.share > 0, SHARED_START, DEALT)
    last_stage = gl.where(schedule.share > 0, SHARED_END, DEALT)
    admit_next_kernel(True)
    if shape.masked or is_scheduled_from_memory(work):
        await_earlier_kernels(True)
        open_tickets(schedule)
    while stage <= last_stage:
        piece = piece_at(schedule, stage, index)
        if piece.first_part < piece.end_part:
            tile, block, end = tile_at(work, piece, shape)
            if tile.first_token < tile.seq.q_len:
                stream = _load_tile(stream, sources, ring, work, tile, block, end, shape)
        if stage == DEALT:
            index = next_dealt(schedule, index)
        stage += (stage != DEALT) | (index >= schedule.dealt)
    order = for_step(blank_order(1), zero + DONE, zero)
    _start_step(sources, ring, stream.step, order, zero + DONE, any_key, stream.next_v, shape)
