"""What the producer tells the consumers with each step, so that they need not know the scheduler.

A warp holds a descriptor in one register, with a field in each lane.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.lanes import fields_of, from_lane, lane_layout, with_fields
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.gluon import gl, jit

# A step's flags. Most steps have none.
FIRST = gl.constexpr(1)  # of a tile; the step's V ends the tile before
DONE = gl.constexpr(2)  # no tile follows, so the step's K is a dummy
AT_EDGE = gl.constexpr(4)  # some of the keys lie outside some query's window, or past the sequence's end
MASKED = gl.constexpr(8)  # the mask's block is partial
PROMOTE = gl.constexpr(16)  # the accumulator is promoted after the step's V
LACKS_PAGES = gl.constexpr(32)  # some of the block's pages may be missing
NEGATED = gl.constexpr(64)  # K's scale is negative, and the tile's is its magnitude
PAST_END = gl.constexpr(128)  # times the count of the block's keys that lie past the sequence's end

KEY_SCALES = gl.constexpr(20)  # from this lane on, the four scales of a block of 8-bit keys
NO_FIXUP = gl.constexpr(0)  # fix-ups count from 1


class FwdSm90Tile(NamedTuple):
    seq: Value
    batch: Value
    head: Value
    first_token: Value
    fixup_in: Value  # from which it continues
    fixup_out: Value  # in which it ends, unfinished
    splits: Value  # of a listed tile
    scale_bits: Value  # of its softmax's scale, if K has one of its own


@jit
def blank_descriptor():
    """That of a tile with no queries."""
    return gl.zeros([32], gl.int32, lane_layout(gl.num_warps()))


@jit
def for_tile(tile):
    return with_fields(blank_descriptor(), 2, tile.seq[:] + tile[1:])


@jit
def for_step(descriptor, flags, block):
    return with_fields(descriptor, 0, (flags, block))


@jit
def flags_of(descriptor):
    return from_lane(descriptor, 0)


@jit
def block_of(descriptor):
    return from_lane(descriptor, 1)


@jit
def softmax_scale(tile, params, traits: gl.constexpr):
    return tile.scale_bits.to(gl.float32, bitcast=True) if traits.k_scaled else params.scoring.scale


@jit
def tile_of(descriptor):
    fields = fields_of(descriptor, 2, 15)
    return FwdSm90Tile(Sequence(*fields[:6]), *fields[6:])
