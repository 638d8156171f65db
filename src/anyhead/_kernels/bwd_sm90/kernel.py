"""The same passes for sm_90, without score options: one warp loads, and the warpgroups compute.

Each holds 64 rows of Q and of the result's gradient while K and V stream past; or, for K's and V's
gradients, the other way round.
"""

from anyhead._kernels.bwd_sm90.consumer import consume
from anyhead._kernels.bwd_sm90.producer import BwdStorage, Pair, find_work, produce
from anyhead._kernels.common.sm90.pipeline import barriers, buffers
from anyhead._kernels.fwd_sm90.kernel import used
from anyhead._runtime.gluon import gl, jit


@jit
def bwd_sm90(
    a0, a1, a2, b0, b1, b2, c0, c1, c2, d0, d1, d2,
    seqs, scoring, statistics, gradients, promoted, m_tiles, traits: gl.constexpr
):  # fmt: skip
    """Descriptors for the chunks of the two tensors that are held, and of the two that stream past."""
    held, streamed = Pair(used(a0, a1, a2), used(b0, b1, b2)), Pair(used(c0, c1, c2), used(d0, d1, d2))
    smem = BwdStorage(
        Pair(buffers(held.k, traits.warpgroups), buffers(held.v, traits.warpgroups)),
        Pair(buffers(streamed.k, traits.stages), buffers(streamed.v, traits.stages)),
        gl.allocate_shared_memory(
            gl.float32, [3 * traits.stages, traits.step], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        barriers(traits.stages + 1, 1),
        barriers(traits.stages, traits.warpgroups),
    )
    work = find_work(seqs, scoring, m_tiles, traits)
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
