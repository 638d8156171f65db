"""Warp-specialised attention: one warp loads through TMA, and two or three warpgroups compute."""

from anyhead._kernels.hopper.consumer import consume
from anyhead._kernels.hopper.gluon import gl, jit
from anyhead._kernels.hopper.producer import Sources, produce
from anyhead._kernels.hopper.ring import make_ring


@jit
def _used(first, second, third):
    if first is None:
        return ()
    elif second is None:
        return (first,)
    elif third is None:
        return (first, second)
    else:
        return (first, second, third)


@jit
def attend(q0, q1, q2, k0, k1, k2, v0, v1, v2, mask, work, result, shape: gl.constexpr):
    """A descriptor for each chunk of Q, K and V: they cannot be launched in a tuple."""
    sources = Sources(_used(q0, q1, q2), _used(k0, k1, k2), _used(v0, v1, v2), (mask,) if mask is not None else ())
    ring = make_ring(*sources, shape)
    if shape.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (ring, work, result, gl.to_tensor(0), shape)),
                (consume, (ring, work, result, gl.to_tensor(1), shape)),
                (produce, (sources, ring, work, shape)),
            ],
            [4, 1],
            [232, 40],
        )
    elif shape.warpgroups == 1:
        gl.warp_specialize([(consume, (ring, work, result, gl.to_tensor(0), shape)), (produce, (sources, ring, work, shape))], [1], [40])
    elif shape.warpgroups == 4:
        gl.warp_specialize([(consume, (ring, work, result, gl.to_tensor(0), shape)), (consume, (ring, work, result, gl.to_tensor(1), shape)),(consume, (ring, work, result, gl.to_tensor(2), shape)),(consume, (ring, work, result, gl.to_tensor(3), shape)),(produce, (sources, ring, work, shape))], [4,4,4,1], [112,112,112,32])
    else:
        gl.warp_specialize(
            [
                (consume, (ring, work, result, gl.to_tensor(0), shape)),
                (consume, (ring, work, result, gl.to_tensor(1), shape)),
                (consume, (ring, work, result, gl.to_tensor(2), shape)),
                (produce, (sources, ring, work, shape)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
