"""The constants, arguments and buffers of `bwd_sm90`, and what the producer tells the other warps."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.lanes import fields_of, from_lane
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.gluon import gl, jit

# A step's flags.
LAST = gl.constexpr(1)  # of its tile
IDLE = gl.constexpr(2)  # it stands for a tile with no steps, and has no rows
DONE = gl.constexpr(4)  # no tile follows
AT_EDGE = gl.constexpr(8)  # a window or a sequence's end hides some scores
MASKED = gl.constexpr(16)  # the mask's block is partial
PAST_END = gl.constexpr(32)  # some of the rows that are held do not exist


@dataclass(frozen=True)
class BwdSm90Traits:
    k: Head
    v: Head
    step: int  # rows that stream past at a time
    warpgroups: int  # that hold different rows
    is_paired: bool
    has_dq_warpgroup: bool
    consumers: int
    stages: int
    held_stages: int
    ds_stages: int
    dq_stages: int
    own_shared: int
    registers: int  # of a consumer's thread
    third_registers: int
    producer_registers: int
    holds_queries: bool
    of_q: bool
    of_k: bool
    of_v: bool
    biased: bool
    masked: bool
    by_squares: bool  # a BlockMask has one kind for a warpgroup's step, which the descriptor brings
    mask_is_row: bool  # all queries share it
    drops: bool
    statistics: int  # for each query that streams past
    promote_every: int  # in steps; 0 for sums in one level
    overlaps_dv: bool  # these two take more registers
    loads_early: bool

    def of_consumer(self, number: int) -> "BwdSm90Traits":
        """With only the gradients that this one sums."""
        if self.is_paired:
            return replace(self, of_v=number == 0, of_k=number == 1)
        return replace(self, of_k=False, of_v=False) if number == self.warpgroups else self


class BwdSm90Params(NamedTuple):
    seqs: Value
    scoring: Value
    mask: Value
    dropout: Value
    statistics: Value
    gradients: Value
    promoted: Value
    grid: Value
    tile_counter: Value
    whole_tiles: Value
    splits: Value  # of each later tile
    split_sums: Value  # of dK and dV, which pass from each of a tile's splits to the next
    splits_done: Value  # for each consumer of each of those tiles
    single: Value  # a SinglePass, or None


class BwdStorage(NamedTuple):
    held: Value
    streamed: Value
    mask: Value
    statistics: Value  # of the queries that stream past
    descriptors: Value
    held_pipeline: Value
    pipeline: Value


class DqStorage(NamedTuple):
    ds: Value
    descriptors: Value  # one for each writer
    ds_pipeline: Value
    dq_pipeline: Value  # its barriers go by writers, which may share one buffer


class BwdTile(NamedTuple):
    seq: Value
    batch: Value  # these three are of the rows that are held
    head: Value
    first_row: Value
    index: Value  # among the tiles that are split; negative for a whole one
    split: Value
    unit_bits: Value  # of dS


class BwdStep(NamedTuple):
    flags: Value
    block: Value
    head: Value  # of the rows that stream past


@jit
def flags_of(descriptor):
    return from_lane(descriptor, 0)


@jit
def step_of(descriptor):
    return BwdStep(*fields_of(descriptor, 0, 3))


@jit
def tile_of(descriptor):
    fields = fields_of(descriptor, 3, 15)
    return BwdTile(Sequence(*fields[:6]), *fields[6:])
