"""What the producer tells the consumers with each step. A warp holds an order with one field in each lane."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.gluon import constexpr_function, gl, jit

# A step's flags. Most steps have none.
FIRST = gl.constexpr(1)  # of a tile; the step's V ends the tile before
DONE = gl.constexpr(2)  # no tile follows, so the step has no K
PARTIAL = gl.constexpr(4)  # some of the keys lie outside some query's band
MASKED = gl.constexpr(8)  # the mask's entries matter
PARK = gl.constexpr(16)  # a stretch of the sums ends with the step's V
PAST_END = gl.constexpr(32)  # times the count of the block's keys that lie past the sequence's end

WHOLE = gl.constexpr(0)  # in place of a handover's number


class Tile(NamedTuple):
    seq: Value
    batch: Value
    head: Value
    first_token: Value
    takes_over: Value  # the handover that it starts from
    hands_over: Value  # the handover that it ends with


@constexpr_function
def order_layout(warps: int):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def _lanes(order):
    return gl.arange(0, 32, order.type.layout)


@jit
def blank_order(warps: gl.constexpr):
    """Of a tile with no queries."""
    return gl.zeros([32], gl.int32, order_layout(warps))


@jit
def for_tile(tile):
    order, fields = blank_order(1), tile.seq[:] + tile[1:]
    for i in gl.static_range(len(fields)):
        order = gl.where(_lanes(order) == i + 2, fields[i], order)
    return order


@jit
def for_step(order, flags, block):
    return gl.where(_lanes(order) == 0, flags, gl.where(_lanes(order) == 1, block, order))


@jit
def field_of(order, lane):
    return gl.sum(gl.where(_lanes(order) == lane, order, 0), 0)


@jit
def flags_of(order):
    return field_of(order, 0)


@jit
def block_of(order):
    return field_of(order, 1)


@jit
def tile_of(order):
    fields = ()
    for lane in gl.static_range(2, 13):
        fields += (field_of(order, gl.to_tensor(lane)),)
    return Tile(Sequence(*fields[:6]), *fields[6:])
