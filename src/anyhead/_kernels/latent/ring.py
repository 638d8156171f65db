"""The blocks of K in flight, and the signals between the warpgroups.

A slot holds V's two halves until P·V has read them. K's other columns are done with sooner, and have one buffer.
"""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.gluon import gl, jit, mbarrier, tma_load
from anyhead._kernels.hopper.producer import block_origin
from anyhead._kernels.hopper.ring import barriers, buffers

# Named barriers. DECAYED is one for even steps and one for odd.
DECAYED, WEIGHED, WEIGHTS_FREE, SUMMED, ENDED = map(gl.constexpr, (8, 10, 11, 12, 13))


class Ring(NamedTuple):
    sources: Value  # a descriptor for a half, and one for the rest
    halves: Value
    rest: Value
    q: Value  # the last 64 of V's columns, and the rest
    weights: Value
    per_row: Value  # the decay of an even step and of an odd one; the peak; the total
    filled: Value  # for each slot, and for the rest


@jit
def make_ring(half, rest, shape: gl.constexpr):
    square: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return Ring(
        (half, rest),
        buffers((half,), 2 * shape.stages),
        buffers((rest,), 1),
        gl.allocate_shared_memory(shape.dtype, [2, 64, 64], square),
        gl.allocate_shared_memory(shape.dtype, [64, 64], square),
        gl.allocate_shared_memory(gl.float32, [4, 64], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(shape.stages + 1, 1),
    )


@jit
def load_halves(ring, slot, work, block, shape: gl.constexpr):
    if block < work.end:
        origin, filled = block_origin(work.tile.seq, work.tile.kv_head, block, 0, 64), ring.filled.index(slot)
        mbarrier.expect(filled, 2 * 64 * shape.v_dim)
        for i in gl.static_range(2):
            tma_load(ring.sources[0], origin + (i * shape.v_dim // 2,), filled, ring.halves[0].index(2 * slot + i))


@jit
def load_rest(ring, work, block, shape: gl.constexpr):
    if shape.k_dim > shape.v_dim and block < work.end:
        origin, filled = block_origin(work.tile.seq, work.tile.kv_head, block, 0, 64), ring.filled.index(shape.stages)
        mbarrier.expect(filled, 2 * 64 * 64)
        tma_load(ring.sources[1], origin + (shape.v_dim,), filled, ring.rest[0].index(0))


@jit
def signal(name):
    gl.inline_asm_elementwise("bar.arrive $1, 384;", "=r,r,~{memory}", [name], gl.int32, False, 1)


@jit
def meet(name, warpgroups: gl.constexpr = 3):
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,n,~{memory}", [name, 128 * warpgroups], gl.int32, False, 1)
