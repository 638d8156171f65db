"""Warp-specialised attention: one warp loads through TMA, and two or three warpgroups compute."""

from anyhead._kernels.hopper.channel import make_barriers, make_channel
from anyhead._kernels.hopper.consumer import consume
from anyhead._kernels.hopper.gluon import gl, jit
from anyhead._kernels.hopper.producer import produce


@jit
def _used(first, second, third):
    if second is None:
        return (first,)
    elif third is None:
        return (first, second)
    else:
        return (first, second, third)


@jit
def attend(q0, q1, q2, k0, k1, k2, v0, v1, v2, work, result, shape: gl.constexpr):
    """A descriptor for each chunk of Q, K and V: they cannot be launched in a tuple."""
    q, k, v = _used(q0, q1, q2), _used(k0, k1, k2), _used(v0, v1, v2)
    keys = make_channel(k, shape.stages, shape.warpgroups)
    values = keys if shape.v_in_k else make_channel(v, shape.stages, shape.warpgroups)
    channels = (make_channel(q, shape.warpgroups * shape.q_stages, 1), keys, values)
    turns = make_barriers(4, 1)
    if shape.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (channels, turns, work, result, 0, shape)),
                (consume, (channels, turns, work, result, 1, shape)),
                (produce, ((q, k, v), channels, work, shape)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (channels, turns, work, result, 0, shape)),
                (consume, (channels, turns, work, result, 1, shape)),
                (consume, (channels, turns, work, result, 2, shape)),
                (produce, ((q, k, v), channels, work, shape)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
