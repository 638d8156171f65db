"""How the warps wait for one another: rings of buffers that TMA fills, and turns on the tensor cores.

Both sides count the blocks that have passed; the count gives the slot and the barriers' phase.
"""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.hopper.gluon import gl, jit, mbarrier, tma_load


class Channel(NamedTuple):
    chunks: Value  # a buffer for each chunk of the head
    filled: Value
    freed: Value


@jit
def make_barriers(count: gl.constexpr, arrivals: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), count=arrivals)
    return barriers


@jit
def make_channel(descriptors, slots: gl.constexpr, readers: gl.constexpr):
    chunks = ()
    for i in gl.static_range(len(descriptors)):
        block = descriptors[i]
        chunks += (gl.allocate_shared_memory(block.dtype, [slots] + block.block_type.shape, block.layout),)
    return Channel(chunks, make_barriers(slots, 1), make_barriers(slots, readers))


@jit
def _place(channel, count):
    slots: gl.constexpr = channel.filled.shape[0]
    count = count.to(gl.uint32)
    return (count % slots).to(gl.int32), (count // slots & 1).to(gl.int32)


@jit
def fill(channel, count, descriptors, origin, rows: gl.constexpr, head: gl.constexpr):
    slot, phase = _place(channel, count)
    mbarrier.wait(channel.freed.index(slot), phase ^ 1)
    filled = channel.filled.index(slot)
    mbarrier.expect(filled, rows * head.edges[-1] * 2)
    for i in gl.static_range(len(descriptors)):
        tma_load(descriptors[i], origin + (head.edges[i],), filled, channel.chunks[i].index(slot))


@jit
def await_block(channel, count):
    slot, phase = _place(channel, count)
    mbarrier.wait(channel.filled.index(slot), phase)


@jit
def block_chunks(channel, count):
    """The block's chunks as (rows, columns) matrices."""
    slot, _ = _place(channel, count)
    matrices = ()
    for i in gl.static_range(len(channel.chunks)):
        chunk = channel.chunks[i].index(slot)
        matrices += (chunk.reshape([chunk.shape[-2], chunk.shape[-1]]),)
    return matrices


@jit
def release(channel, count):
    slot, _ = _place(channel, count)
    mbarrier.arrive(channel.freed.index(slot))


@jit
def await_turn(turns, step, warpgroup: gl.constexpr, shape: gl.constexpr):
    """The warpgroups use the tensor cores in turn, so that one's products overlap the others' softmax."""
    if shape.take_turns:
        mbarrier.wait(turns.index(warpgroup), (step + (warpgroup == 0)) & 1)


@jit
def pass_turn(turns, warpgroup: gl.constexpr, shape: gl.constexpr):
    if shape.take_turns:
        mbarrier.arrive(turns.index((warpgroup + 1) % shape.warpgroups))
