"""What the producer tells the consumers with each step. A warp holds an order with one field in each lane."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.gluon import constexpr_function, gl, jit

# A step's flags. Most steps have none.
FIRST = gl.constexpr(1)  # of a tile; the step's V ends the tile before
DONE = gl.constexpr(2)  # no tile follows, so the step has no K
AT_WINDOW_EDGE = gl.constexpr(4)  # some of the keys lie outside some query's band
MASKED = gl.constexpr(8)  # the mask's entries matter
PROMOTE = gl.constexpr(16)  # a stretch of the sums ends with the step's V
PAST_END = gl.constexpr(32)  # times the count of the block's keys that lie past the sequence's end

NO_FIXUP = gl.constexpr(0)  # in place of a handover's number


class Tile(NamedTuple):
    seq: Value
    batch: Value
    head: Value
    first_token: Value
    fixup_in: Value  # the handover that it starts from
    fixup_out: Value  # the handover that it ends with


@constexpr_function
def lane_layout(warps: int):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def _lanes(descriptor):
    return gl.arange(0, 32, descriptor.type.layout)


@jit
def blank_descriptor(warps: gl.constexpr):
    """Of a tile with no queries."""
    return gl.zeros([32], gl.int32, lane_layout(warps))


@jit
def for_tile(tile):
    descriptor, fields = blank_descriptor(1), tile.seq[:] + tile[1:]
    for i in gl.static_range(len(fields)):
        descriptor = gl.where(_lanes(descriptor) == i + 2, fields[i], descriptor)
    return descriptor


@jit
def for_step(descriptor, flags, block):
    return gl.where(_lanes(descriptor) == 0, flags, gl.where(_lanes(descriptor) == 1, block, descriptor))


@jit
def field_of(descriptor, lane):
    return gl.sum(gl.where(_lanes(descriptor) == lane, descriptor, 0), 0)


@jit
def flags_of(descriptor):
    return field_of(descriptor, 0)


@jit
def block_of(descriptor):
    return field_of(descriptor, 1)


@jit
def tile_of(descriptor):
    fields = ()
    for lane in gl.static_range(2, 13):
        fields += (field_of(descriptor, gl.to_tensor(lane)),)
    return Tile(Sequence(*fields[:6]), *fields[6:])
