"""How the warps wait for one another: a ring of buffers that TMA fills, and turns on the tensor cores.

A step's slot holds its order, its K and its mask, and the V of the step before. Both sides count the steps;
the count gives the slot and the barriers' phase.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._runtime.gluon import barrier, gl, jit, mbarrier

_FIRST_FREE_BARRIER = gl.constexpr(8)  # of the 16 named ones; Triton takes one for each partition


class SharedStorage(NamedTuple):
    q: Value  # these four have a buffer for each chunk
    k: Value
    v: Value
    mask: Value
    descriptors: Value
    full: Value
    empty: Value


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
def allocate_storage(q, k, v, mask, traits: gl.constexpr):
    return SharedStorage(
        buffers(q, traits.q_stages * traits.warpgroups),
        buffers(k, traits.stages),
        buffers(v, traits.stages),
        buffers(mask, traits.stages * traits.warpgroups),
        gl.allocate_shared_memory(gl.int32, [traits.stages, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(traits.stages, 1),
        barriers(traits.stages, traits.warpgroups),
    )


@jit
def _place(smem, step):
    stages: gl.constexpr = smem.full.shape[0]
    step = step.to(gl.uint32)
    return (step % stages).to(gl.int32), (step // stages & 1).to(gl.int32)


@jit
def open_slot(smem, step, descriptor):
    """The step's slot, once it is free."""
    stage, phase = _place(smem, step)
    mbarrier.wait(smem.empty.index(stage), phase ^ 1)
    smem.descriptors.index(stage).store(descriptor)
    barrier()
    return stage


@jit
def await_release(smem, earlier, step):
    """Until the consumers are past an earlier step than this one, whose slot is open."""
    stage, phase = _place(smem, earlier)
    mbarrier.wait(smem.empty.index(stage), phase, pred=earlier > step - smem.full.shape[0])


@jit
def await_step(smem, step):
    stage, phase = _place(smem, step)
    mbarrier.wait(smem.full.index(stage), phase)
    return stage


@jit
def matrices(chunk_buffers, index):
    """A block's chunks, as (rows, columns)."""
    chunks = ()
    for i in gl.static_range(len(chunk_buffers)):
        chunk = chunk_buffers[i].index(index)
        chunks += (chunk.reshape([chunk.shape[-2], chunk.shape[-1]]),)
    return chunks


@jit
def release(smem, stage):
    mbarrier.arrive(smem.empty.index(stage))


@jit
def _named_barrier(instruction: gl.constexpr, warpgroup):
    gl.inline_asm_elementwise(
        instruction + " $1, 256;", "=r,r", [_FIRST_FREE_BARRIER + warpgroup], gl.int32, is_pure=False, pack=1
    )


@jit
def ping_pong_wait(warpgroup):
    """The warpgroups use the tensor cores in turn, so that one's products overlap the others' softmax."""
    _named_barrier("bar.sync", warpgroup)


@jit
def ping_pong_arrive(warpgroup, traits: gl.constexpr):
    _named_barrier("bar.arrive", (warpgroup + 1) % traits.warpgroups)
