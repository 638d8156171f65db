"""Vectors with one element in each lane of a warp. Every warp has its own copy."""

from anyhead._kernels.common.arithmetic import uniform
from anyhead._runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def lane_layout(warps: int):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def lanes(warps: gl.constexpr):
    return gl.arange(0, 32, lane_layout(warps))


@jit
def threads():
    return gl.arange(0, 32 * gl.num_warps(), lane_layout(gl.num_warps()))


@jit
def own_thread():
    """A scalar that differs between threads."""
    return gl.inline_asm_elementwise("mov.b32 $0, %tid.x;", "=r", [], gl.int32, True, 1)


@jit
def own_warp():
    return uniform(own_thread() >> 5)


@jit
def from_lane(vector, lane):
    """One element, as a scalar. It needs no barrier."""
    return gl.sum(gl.where(gl.arange(0, 32, vector.type.layout) == lane, vector, 0), 0)


@jit
def with_fields(vector, first: gl.constexpr, fields):
    """With one in each lane from `first` on. A warp can so keep many scalars in one register."""
    for i in gl.static_range(len(fields)):
        vector = gl.where(gl.arange(0, 32, vector.type.layout) == first + i, fields[i], vector)
    return vector


@jit
def fields_of(vector, first: gl.constexpr, end: gl.constexpr):
    fields = ()
    for lane in gl.static_range(first, end):
        fields += (from_lane(vector, gl.to_tensor(lane)),)
    return fields
