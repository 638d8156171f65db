"""The warp that walks the schedule, loads each step's blocks, and writes its order."""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.hopper.gluon import gl, jit, mbarrier, tma_load
from anyhead._kernels.hopper.orders import DONE, FIRST, MASKED, PARTIAL, blank_order, for_step, for_tile
from anyhead._kernels.hopper.ring import await_release, open_slot
from anyhead._kernels.hopper.tiles import (
    DEALT,
    SHARED_END,
    SHARED_START,
    is_scheduled_from_memory,
    next_block,
    next_dealt,
    open_tickets,
    piece_at,
    tile_at,
)
from anyhead._kernels.parts.sequences import Sequence, whole_blocks


class Sources(NamedTuple):
    """A descriptor for each chunk."""

    q: Value
    k: Value
    v: Value
    mask: Value


@jit
def _load(descriptors, origin, head: gl.constexpr, buffers, index, filled):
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
    _load(sources.k, keys, gl.constexpr(shape.k), ring.k, slot, filled)
    _load(sources.v, values, gl.constexpr(shape.v), ring.v, slot, filled)
    return slot


@jit
def _block_origin(seq, kv_head, block, segment, shape: gl.constexpr):
    """Clipped to the sequence, as `descriptors.for_keys` describes. Key 0 stands in for an empty one."""
    keys = gl.minimum(gl.maximum(seq.kv_len - block * shape.block_k, 1), shape.block_k)
    first = gl.where(seq.kv_len > 0, seq.kv_start + (block - segment.first) * shape.block_k, 0)
    return seq.index, kv_head, first + keys, shape.block_k - keys


@jit
def _await_earlier_kernels():
    """A launch may overlap the end of the one before. No warp may touch memory until this one has waited."""
    both: gl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
    gl.inline_asm_elementwise(both, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@jit
def produce(sources, ring, work, shape: gl.constexpr):
    warpgroups: gl.constexpr = shape.warpgroups
    zero = gl.to_tensor(0)
    any_key = (zero, zero, zero + 1, zero + shape.block_k - 1)  # for the first step's V and the last one's K
    step, visits, values = zero, zero, any_key
    q_read = (zero - shape.stages,) * 2  # the last step that read each of the last two tiles' Q
    schedule, index = work.schedule, gl.program_id(0)
    stage, last_stage = (
        gl.where(schedule.share > 0, SHARED_START, DEALT),
        gl.where(schedule.share > 0, SHARED_END, DEALT),
    )
    if shape.masked or is_scheduled_from_memory(work):
        _await_earlier_kernels()
        open_tickets(schedule)
    while stage <= last_stage:
        piece = piece_at(schedule, stage, index)
        if piece.first_part < piece.end_part:
            tile, block, end = tile_at(work, piece, shape)
            seq, token = tile.seq, tile.first_token
            if token < seq.q_len:
                block, masked = next_block(work.mask, tile, block, end, shape)
                # A tile that sees nothing still needs its results, so it gets one block with no keys.
                seq = Sequence(*seq[:4], gl.where(block < end, seq.kv_len, 0), seq.offset)  # type: ignore[call-arg]
                end = gl.maximum(end, block + 1)
                last_token = gl.minimum(token + 64 * warpgroups, seq.q_len) - 1
                whole_first, whole_end = whole_blocks(seq, token, last_token, work.scoring, shape.block_k)
                order, kv_head, first_step = for_tile(seq, tile), tile.head // work.seqs.group, step
                if step == 0:
                    _await_earlier_kernels()
                while block < end:
                    partial = (block < whole_first) | (block >= whole_end)
                    flags = (step == first_step) * FIRST + partial * PARTIAL + masked * MASKED
                    keys = _block_origin(seq, kv_head, block, work.segment, shape)
                    order = for_step(order, flags, block)
                    slot = _start_step(sources, ring, step, order, flags, keys, values, shape)
                    filled = ring.filled.index(slot)
                    if len(sources.mask) > 0:
                        if masked:
                            plane = (seq.index % work.mask.batches, tile.head % work.mask.heads)
                            for i in gl.static_range(warpgroups):
                                origin = plane + (token + 64 * i, block * shape.block_k)
                                tma_load(
                                    sources.mask[0], origin, filled, ring.mask[0].index(slot * warpgroups + i)
                                )
                    if step == first_step:
                        await_release(ring, q_read[-shape.q_stages], step)
                        for i in gl.static_range(warpgroups):
                            origin = (tile.batch, tile.head, seq.q_start + token + 64 * i)
                            buffer = (visits & shape.q_stages - 1) * warpgroups + i
                            _load(sources.q, origin, gl.constexpr(shape.k), ring.q, buffer, filled)
                    step, values = step + 1, keys
                    block, masked = next_block(work.mask, tile, block + 1, end, shape)
                q_read = (q_read[1], step - 1)
                visits += 1
        if stage == DEALT:
            index = next_dealt(schedule, index)
        stage += (stage != DEALT) | (index >= schedule.dealt)
    flags = zero + DONE
    _start_step(sources, ring, step, for_step(blank_order(1), flags, zero), flags, any_key, values, shape)
