"""What the producer and the consumers both know: the constants, the arguments and the shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._runtime.gluon import gl, jit
from anyhead._spec import call

UNBOUNDED = gl.constexpr(call.UNBOUNDED)


@dataclass(frozen=True)
class FwdSm90Traits:
    k: Head
    v: Head
    acc_edges: tuple[int, ...]  # V's real width, in powers of two
    block_k: int
    warpgroups: int
    stages: int
    q_stages: int
    registers: int  # of a consumer's thread
    producer_registers: int
    biased: bool
    masked: bool
    max_offset: float
    promote_every: int  # in blocks; 0 for sums in one level


class Segment(NamedTuple):
    """One launch's blocks. K and V begin with the first; an end of UNBOUNDED makes it the last launch."""

    first: Value
    end: Value


class Fixups(NamedTuple):
    """Unfinished rows that pass between CTAs, or between segments. With split-KV these are the `Partials`."""

    acc_o: Value  # (fix-ups, rows of a tile, V's width)
    stats: Value  # (fix-ups, rows of a tile, 2): the row max and the row sum
    flags: Value  # (fix-ups, warpgroups), under stream-K


class FwdSm90Params(NamedTuple):
    seqs: Value
    scoring: Value
    mask: Value
    pack_bits: Value  # a tile's rows are (query, head) pairs, for 2**pack_bits heads of one group
    grid: Value  # over those packs of heads
    scheduler: Value
    fixups: Value
    segment: Value
    promoted: Value  # each warpgroup's second level of accumulation


class FwdSm90Storage(NamedTuple):
    q: Value  # these four have buffers for each chunk
    k: Value
    v: Value
    mask: Value
    descriptors: Value
    pipeline: Value


@jit
def token_and_head(tile, row, params):
    return tile.first_token + (row >> params.pack_bits), tile.head + (row & (1 << params.pack_bits) - 1)


@jit
def q_buffer(visits, warpgroup, traits: gl.constexpr):
    """`visits` counts the CTA's earlier tiles."""
    return (visits & traits.q_stages - 1) * traits.warpgroups + warpgroup
