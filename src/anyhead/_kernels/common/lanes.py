"""Vectors with one element in each lane of a warp. Every warp has its own copy."""

from anyhead._runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def lane_layout(warps: int):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def lanes(warps: gl.constexpr):
    return gl.arange(0, 32, lane_layout(warps))


@jit
def from_lane(vector, lane):
    """One element, as a scalar. It needs no barrier."""
    return gl.sum(gl.where(gl.arange(0, 32, vector.type.layout) == lane, vector, 0), 0)
