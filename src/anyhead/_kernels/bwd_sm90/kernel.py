"""One pass for one tile. For dQ, a tile of Q and dO is held while K and V stream past. For dK and dV it is
the other way round. `bwd_portable` runs before and after it, and describes the whole sequence.

Warp roles
    producer    one warp, which loads through TMA, and prepares the statistics of queries that stream past
    consumers   two or three warpgroups, each of which holds 64 of the tile's rows

Buffers
    once        the rows that are held
    each stage  the rows that stream past, with their statistics if they are queries

Who waits for whom
    The producer waits for a stage to be empty. A consumer waits once for the rows that it holds, then for
    each stage to be full, and for its turn if the pass has a ping-pong. No CTA waits for another.
"""

from anyhead._kernels.bwd_sm90.consumer import consume
from anyhead._kernels.bwd_sm90.producer import BwdStorage, produce
from anyhead._kernels.common.backward.passes import Pair, find_work
from anyhead._kernels.common.pipeline.tma import make_tma_pipeline
from anyhead._kernels.common.sm90.tma_loads import chunk_buffers, present
from anyhead._runtime.gluon import gl, jit


@jit
def bwd_sm90(
    a0, a1, a2, b0, b1, b2, c0, c1, c2, d0, d1, d2,
    seqs, scoring, statistics, gradients, promoted, grid, traits: gl.constexpr
):  # fmt: skip
    """It takes TMA descriptors for the chunks of the two held tensors, and of the two that stream."""
    held, streamed = (
        Pair(present(a0, a1, a2), present(b0, b1, b2)),
        Pair(present(c0, c1, c2), present(d0, d1, d2)),
    )
    smem = BwdStorage(
        Pair(chunk_buffers(held.k, traits.warpgroups), chunk_buffers(held.v, traits.warpgroups)),
        Pair(chunk_buffers(streamed.k, traits.stages), chunk_buffers(streamed.v, traits.stages)),
        gl.allocate_shared_memory(
            gl.float32, [3 * traits.stages, traits.step], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        make_tma_pipeline(1, 0),
        make_tma_pipeline(traits.stages, traits.warpgroups),
    )
    work = find_work(seqs, scoring, grid, 64 * traits.warpgroups, traits.step, traits.of_q)
    first, second, third = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2)
    if traits.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (smem, work, seqs, scoring, statistics, gradients, promoted, first, traits)),
                (consume, (smem, work, seqs, scoring, statistics, gradients, promoted, second, traits)),
                (produce, (held, streamed, smem, work, seqs, statistics, traits)),
            ],
            [4, 1],
            [traits.registers, traits.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (smem, work, seqs, scoring, statistics, gradients, promoted, first, traits)),
                (consume, (smem, work, seqs, scoring, statistics, gradients, promoted, second, traits)),
                (consume, (smem, work, seqs, scoring, statistics, gradients, promoted, third, traits)),
                (produce, (held, streamed, smem, work, seqs, statistics, traits)),
            ],
            [4, 4, 1],
            [traits.registers, traits.registers, traits.producer_registers],
        )
