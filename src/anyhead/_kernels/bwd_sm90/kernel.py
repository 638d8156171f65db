"""The same passes for sm_90, without score options: one warp loads, and the warpgroups compute.

Each holds 64 rows of Q and of the result's gradient while K and V stream past; or, for K's and V's
gradients, the other way round.
"""

from anyhead._kernels.bwd_sm90.consumer import consume
from anyhead._kernels.bwd_sm90.producer import Pair, Ring, find_work, produce
from anyhead._kernels.common.sm90.pipeline import barriers, buffers
from anyhead._kernels.fwd_sm90.kernel import used
from anyhead._runtime.gluon import gl, jit


@jit
def hopper_gradients(
    a0, a1, a2, b0, b1, b2, c0, c1, c2, d0, d1, d2,
    seqs, scoring, statistics, gradients, lot, slots, shape: gl.constexpr
):  # fmt: skip
    """Descriptors for the chunks of the two tensors that are held, and of the two that stream past."""
    held, streamed = Pair(used(a0, a1, a2), used(b0, b1, b2)), Pair(used(c0, c1, c2), used(d0, d1, d2))
    ring = Ring(
        Pair(buffers(held.k, shape.warpgroups), buffers(held.v, shape.warpgroups)),
        Pair(buffers(streamed.k, shape.stages), buffers(streamed.v, shape.stages)),
        gl.allocate_shared_memory(
            gl.float32, [3 * shape.stages, shape.step], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        barriers(shape.stages + 1, 1),
        barriers(shape.stages, shape.warpgroups),
    )
    work = find_work(seqs, scoring, slots, shape)
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if shape.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (ring, work, seqs, scoring, statistics, gradients, lot, first, shape)),
                (consume, (ring, work, seqs, scoring, statistics, gradients, lot, second, shape)),
                (produce, (held, streamed, ring, work, seqs, statistics, shape)),
            ],
            [4, 1],
            [shape.registers, shape.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (ring, work, seqs, scoring, statistics, gradients, lot, first, shape)),
                (consume, (ring, work, seqs, scoring, statistics, gradients, lot, second, shape)),
                (consume, (ring, work, seqs, scoring, statistics, gradients, lot, third, shape)),
                (produce, (held, streamed, ring, work, seqs, statistics, shape)),
            ],
            [4, 4, 1],
            [shape.registers, shape.registers, shape.producer_registers],
        )
