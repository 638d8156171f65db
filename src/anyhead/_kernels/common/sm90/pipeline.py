"""How the warps wait for one another: a ring of buffers that TMA fills, and turns on the tensor cores.

A step's slot holds its order, its K and its mask, and the V of the step before. Both sides count the steps;
the count gives the slot and the barriers' phase.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._runtime.gluon import barrier, gl, jit, mbarrier

_FIRST_FREE_BARRIER = gl.constexpr(8)  # of the 16 named ones; Triton takes one for each partition


class Ring(NamedTuple):
    q: Value  # these four have a buffer for each chunk
    k: Value
    v: Value
    mask: Value
    orders: Value
    filled: Value
    freed: Value


@jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(made.index(i), count=arrivals)
    return made


@jit
def buffers(descriptors, count: gl.constexpr):
    chunks = ()
    for i in gl.static_range(len(descriptors)):
        block = descriptors[i]
        chunks += (gl.allocate_shared_memory(block.dtype, [count] + block.block_type.shape, block.layout),)
    return chunks


@jit
def make_ring(q, k, v, mask, shape: gl.constexpr):
    return Ring(
        buffers(q, shape.q_stages * shape.warpgroups),
        buffers(k, shape.stages),
        buffers(v, shape.stages),
        buffers(mask, shape.stages * shape.warpgroups),
        gl.allocate_shared_memory(gl.int32, [shape.stages, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(shape.stages, 1),
        barriers(shape.stages, shape.warpgroups),
    )


@jit
def _place(ring, step):
    slots: gl.constexpr = ring.filled.shape[0]
    step = step.to(gl.uint32)
    return (step % slots).to(gl.int32), (step // slots & 1).to(gl.int32)


@jit
def open_slot(ring, step, order):
    """The step's slot, once it is free."""
    slot, phase = _place(ring, step)
    mbarrier.wait(ring.freed.index(slot), phase ^ 1)
    ring.orders.index(slot).store(order)
    barrier()
    return slot


@jit
def await_release(ring, earlier, step):
    """Until the consumers are past an earlier step than this one, whose slot is open."""
    slot, phase = _place(ring, earlier)
    mbarrier.wait(ring.freed.index(slot), phase, pred=earlier > step - ring.filled.shape[0])


@jit
def await_step(ring, step):
    slot, phase = _place(ring, step)
    mbarrier.wait(ring.filled.index(slot), phase)
    return slot


@jit
def matrices(chunk_buffers, index):
    """A block's chunks, as (rows, columns)."""
    chunks = ()
    for i in gl.static_range(len(chunk_buffers)):
        chunk = chunk_buffers[i].index(index)
        chunks += (chunk.reshape([chunk.shape[-2], chunk.shape[-1]]),)
    return chunks


@jit
def release(ring, slot):
    mbarrier.arrive(ring.freed.index(slot))


@jit
def _named_barrier(instruction: gl.constexpr, warpgroup):
    gl.inline_asm_elementwise(
        instruction + " $1, 256;", "=r,r", [_FIRST_FREE_BARRIER + warpgroup], gl.int32, is_pure=False, pack=1
    )


@jit
def await_turn(warpgroup):
    """The warpgroups use the tensor cores in turn, so that one's products overlap the others' softmax."""
    _named_barrier("bar.sync", warpgroup)


@jit
def pass_turn(warpgroup, shape: gl.constexpr):
    _named_barrier("bar.arrive", (warpgroup + 1) % shape.warpgroups)
