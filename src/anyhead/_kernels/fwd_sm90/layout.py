"""What the producer and the consumers both know: the constants, the arguments and the shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.pipeline.cp_async import RowLayout
from anyhead._runtime.gluon import gl, jit
from anyhead._spec import call

UNBOUNDED, MAX_LENGTH = gl.constexpr(call.UNBOUNDED), gl.constexpr(call.MAX_LENGTH)


@dataclass(frozen=True)
class FwdSm90Traits:
    eight_bits: bool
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
    by_squares: bool  # a BlockMask has one kind for a warpgroup's step, which the descriptor brings
    mask_is_usual: bool  # it comes by squares or through TMA, and so stays within the usual steps
    is_lazy: bool
    max_offset: float
    promote_every: int  # in blocks; 0 for sums in one level
    promoted_bytes: int  # of shared memory, if the second level lies there
    invariant: bool  # each row raises its own max, and each promotion ends a segment of the keys
    odd_pack: int  # heads that share a tile, if they are no power of two; else 0
    k_scaled: bool
    listed: bool
    skips_idle: bool
    run: int  # keys that TMA brings from a page at a time; 0 if it reads no pages
    page_is_run: bool
    tables: tuple[int, ...]  # of the caches, those whose tables differ
    by_row: bool  # the producer copies rows itself
    stored: tuple[RowLayout, ...]  # K's and V's, if it converts them too
    raw_stages: int
    raw_run: int  # keys that TMA brings to a raw stage at a time; 0 if the threads copy them
    producer_warps: int

    @property
    def itemsize(self) -> int:
        return 1 if self.eight_bits else 2

    @property
    def reads_caches(self) -> bool:
        """Whether it needs more of K and V than TMA's descriptors."""
        return self.by_row or self.k_scaled or len(self.tables) > 0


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
    dropout: Value
    pack_bits: Value  # a tile's rows are (query, head) pairs, for 2**pack_bits heads, unless the pack is odd
    grid: Value  # over those packs of heads
    last_section: Value  # its first pack, counted through the batch
    scheduler: Value  # a WorkList, if the work is listed
    fixups: Value
    segment: Value
    promoted: Value  # each warpgroup's second level of accumulation
    caches: Value  # K and V if it `reads_caches`, and else ()


class Sources(NamedTuple):
    """A TMA descriptor for each chunk."""

    q: Value
    k: Value
    v: Value
    mask: Value
    blank: Value  # one that gives zeros, for a page that is not there


class FwdSm90Storage(NamedTuple):
    q: Value  # these four have buffers for each chunk
    k: Value
    v: Value
    mask: Value
    descriptors: Value
    pipeline: Value


@jit
def tokens_of(warpgroups, params, traits: gl.constexpr):
    """The queries that so many warpgroups hold."""
    if traits.odd_pack > 0:
        return warpgroups * (64 // traits.odd_pack)
    else:
        return 64 * warpgroups >> anchored(params.pack_bits)


@jit
def token_and_head(tile, warpgroup, row, params, traits: gl.constexpr):
    """An odd pack leaves a warpgroup's last rows empty. Their token lies past any sequence."""
    if traits.odd_pack > 0:
        token, member = row // traits.odd_pack, row % traits.odd_pack
        token = gl.where(
            token < 64 // traits.odd_pack, token + tokens_of(warpgroup, params, traits), MAX_LENGTH
        )
        return tile.first_token + token, tile.head + member
    else:
        row += 64 * warpgroup
        return tile.first_token + (row >> params.pack_bits), tile.head + (row & (1 << params.pack_bits) - 1)


@jit
def q_buffer(visits, warpgroup, traits: gl.constexpr):
    """`visits` counts the CTA's earlier tiles."""
    return (visits & traits.q_stages - 1) * traits.warpgroups + warpgroup
