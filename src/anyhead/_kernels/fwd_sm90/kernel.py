"""Warp-specialised attention: one warp loads through TMA, and two to four warpgroups compute."""

from anyhead._kernels.common.sm90.pipeline import allocate_storage
from anyhead._kernels.fwd_sm90.consumer import consume
from anyhead._kernels.fwd_sm90.producer import Sources, produce
from anyhead._runtime.gluon import gl, jit


@jit
def used(first, second, third):
    if first is None:
        return ()
    elif second is None:
        return (first,)
    elif third is None:
        return (first, second)
    else:
        return (first, second, third)


@jit
def fwd_sm90(q0, q1, q2, k0, k1, k2, v0, v1, mask, work, result, traits: gl.constexpr):
    """A descriptor for each chunk of Q, K and V: they cannot be launched in a tuple."""
    sources = Sources(
        used(q0, q1, q2), used(k0, k1, k2), used(v0, v1, None), (mask,) if mask is not None else ()
    )
    smem = allocate_storage(*sources, traits)
    # A partition's arguments must stand in the call itself, so each count has its own.
    first, second, third, fourth = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2), gl.to_tensor(3)
    if traits.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (smem, work, result, first, traits)),
                (consume, (smem, work, result, second, traits)),
                (produce, (sources, smem, work, traits)),
            ],
            [4, 1],
            [traits.registers, traits.producer_registers],
        )
    elif traits.warpgroups == 3:
        gl.warp_specialize(
            [
                (consume, (smem, work, result, first, traits)),
                (consume, (smem, work, result, second, traits)),
                (consume, (smem, work, result, third, traits)),
                (produce, (sources, smem, work, traits)),
            ],
            [4, 4, 1],
            [traits.registers, traits.registers, traits.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (smem, work, result, first, traits)),
                (consume, (smem, work, result, second, traits)),
                (consume, (smem, work, result, third, traits)),
                (consume, (smem, work, result, fourth, traits)),
                (produce, (sources, smem, work, traits)),
            ],
            [4, 4, 4, 1],
            [traits.registers, traits.registers, traits.registers, traits.producer_registers],
        )
