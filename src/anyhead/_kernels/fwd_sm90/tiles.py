"""Which tiles a program works through, and which of their blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL
from anyhead._kernels.common.score_options import mask_rows
from anyhead._kernels.common.sequences import divided, find_ranked_tile, given, is_sized_in_memory, key_blocks
from anyhead._kernels.fwd_sm90.work_descriptor import NO_FIXUP, Tile, lane_layout
from anyhead._runtime.gluon import gl, jit
from anyhead._spec import call

UNBOUNDED = gl.constexpr(call.UNBOUNDED)
PARTS = gl.constexpr(1024)  # into which a tile's keys can be cut
STREAM_K_HEAD, WHOLE_TILES, STREAM_K_MIDDLE, STREAM_K_TAIL = map(
    gl.constexpr, range(4)
)  # the stages of a program's work
# Flags lie in memory that nobody has cleared. So a raised one holds 64 random bits, until it is wiped.
RAISED = gl.constexpr(0x7FF5_9C3A_7FD1_E64B)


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


class Schedule(NamedTuple):
    """A plane is a batch entry's pack of heads. A section's planes advance together, longest tiles first."""

    pack_bits: Value  # a tile's rows are (query, head) pairs, for 2**pack_bits heads of one group
    m_tiles: Value
    planes: Value
    section: Value
    splits: Value  # of each tile's keys, if there are too few tiles
    whole_tiles: Value  # tiles, or their splits, that are dealt out; the programs share the rest evenly
    share: Value  # of those, in parts: from one tile to under two
    tile_counter: Value  # if given, a flag and a count: each tile goes to the program that is free first


class Segment(NamedTuple):
    """One launch's blocks. K and V begin with the first; an end of UNBOUNDED makes it the last launch."""

    first: Value
    end: Value


class Work(NamedTuple):
    seqs: Value
    scoring: Value
    mask: Value
    schedule: Value
    fixups: Value
    segment: Value
    promoted: Value  # where each warpgroup parks its sums


class Piece(NamedTuple):
    index: Value  # of the tile
    split: Value
    first_part: Value
    end_part: Value


@jit
def piece_at(schedule, phase, index):
    """A share is the end of one tile, perhaps a whole one, and the start of the next. Any may be empty.

    The start comes first and the end last, so a tile has long been handed over when it is needed.
    """
    tile, split, start, end = index, index * 0, index * 0, index * 0 + PARTS
    if schedule.splits > 1:
        tile, split = divided(index, schedule.splits)
        start, end = [divided((split + i) * PARTS, schedule.splits)[0] for i in (0, 1)]
    piece = Piece(tile, split, start, gl.where(index < schedule.whole_tiles, end, 0))
    if phase != WHOLE_TILES:
        cta, shared = gl.program_id(0), (schedule.m_tiles * schedule.planes - schedule.whole_tiles) * PARTS
        low = gl.minimum(cta * schedule.share, shared)
        high = gl.minimum((cta + 1) * schedule.share, shared)
        inner_low, inner_high = gl.cdiv(low, PARTS) * PARTS, high // PARTS * PARTS
        start = gl.where(
            phase == STREAM_K_HEAD, inner_high, gl.where(phase == STREAM_K_MIDDLE, inner_low, low)
        )
        end = gl.where(
            phase == STREAM_K_HEAD, high, gl.where(phase == STREAM_K_MIDDLE, inner_high, inner_low)
        )
        piece = Piece(
            schedule.whole_tiles + start // PARTS, split * 0, start % PARTS, start % PARTS + end - start
        )
    return piece


@jit
def is_scheduled_from_memory(work):
    return is_sized_in_memory(work.seqs) | given(work.schedule.tile_counter)


@jit
def reset_tile_counter(schedule):
    if given(schedule.tile_counter) & (gl.program_id(0) == 0):
        gl.store(schedule.tile_counter + 1, 0)
        gl.atomic_xchg(schedule.tile_counter, RAISED, sem="release")


@jit
def next_whole_tile(schedule, index):
    """The tile that follows this one. A ticket is drawn after each tile, and the last one wipes the flag."""
    if given(schedule.tile_counter):
        waiting = index < gl.num_programs(0)
        while waiting:
            waiting = gl.atomic_add(schedule.tile_counter, 0, sem="acquire") != RAISED
        index = gl.atomic_add(schedule.tile_counter + 1, 1, sem="relaxed").to(gl.int32)
        gl.store(schedule.tile_counter, 0, index == schedule.whole_tiles - 1)
    return index + gl.num_programs(0)


@jit
def last_token_of(seq, first_token, schedule, traits: gl.constexpr):
    return gl.minimum(first_token + (64 * traits.warpgroups >> schedule.pack_bits), seq.q_len) - 1


@jit
def token_and_head(tile, row, schedule):
    return tile.first_token + (row >> schedule.pack_bits), tile.head + (row & (1 << schedule.pack_bits) - 1)


@jit
def tile_at(work, piece, traits: gl.constexpr):
    """The tile, and the range of its blocks."""
    block_q: gl.constexpr = 64 * traits.warpgroups
    schedule = work.schedule
    section, place = divided(piece.index, schedule.section * schedule.m_tiles)
    first_plane = section * schedule.section
    rank, plane = divided(place, gl.minimum(schedule.section, schedule.planes - first_plane))
    batch, head = divided(first_plane + plane << schedule.pack_bits, work.seqs.q_heads)
    lane = gl.arange(0, 32, lane_layout(1))
    seq, first_row = find_ranked_tile(
        work.seqs, batch, rank, schedule.m_tiles, 1 << schedule.pack_bits, lane, block_q
    )
    first_token = first_row >> schedule.pack_bits
    last_token = last_token_of(seq, first_token, schedule, traits)
    first, end = key_blocks(seq, first_token, last_token, work.scoring, traits.block_k)
    first, end = gl.maximum(first, work.segment.first), gl.minimum(end, work.segment.end)
    blocks = gl.maximum(end - first, 0).to(gl.int64)
    fixup_in = gl.where(piece.first_part > 0, gl.program_id(0), NO_FIXUP)
    fixup_out = gl.where(piece.end_part < PARTS, gl.program_id(0) + 1, NO_FIXUP)
    fixup_in = gl.where(work.segment.first > 0, piece.index + 1, fixup_in)
    fixup_out = gl.where(work.segment.end < UNBOUNDED, piece.index + 1, fixup_out)
    fixup_in = gl.where(
        schedule.splits > 1, gl.where(work.segment.first > 0, piece.split + 1, NO_FIXUP), fixup_in
    )
    fixup_out = gl.where(schedule.splits > 1, piece.split + 1, fixup_out)
    return (
        Tile(seq, batch, head, first_token, fixup_in, fixup_out),
        first + (blocks * piece.first_part // PARTS).to(gl.int32),
        first + (blocks * piece.end_part // PARTS).to(gl.int32),
    )


@jit
def next_block(mask, tile, block, end, traits: gl.constexpr):
    """The first block from this one on that the mask does not wholly hide, and whether it hides any of it."""
    if traits.masked:
        summary = mask_rows(
            mask.summary, mask, tile.seq, tile.first_token // mask.tokens_per_block, tile.head
        )
        lane = gl.arange(0, 32, lane_layout(1))
        found = 64 + block * 0
        while found == 64:
            state = gl.load(
                summary + (block + lane) * mask.summary.column_stride, block + lane < end, other=PARTIAL
            )
            found = gl.min(gl.where(state == EMPTY, 64, 2 * lane + (state == PARTIAL)), 0)
            block += found >> 1
        return block, (found & 1 == 1) & (block < end)
    else:
        return block, gl.to_tensor(False)
