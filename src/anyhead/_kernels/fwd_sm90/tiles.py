"""Which tiles a program works through, and which of their blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.block_summary import HIDDEN, MIXED
from anyhead._kernels.common.score_options import mask_rows
from anyhead._kernels.common.sequences import divided, find_ranked_tile, given, is_sized_in_memory, key_blocks
from anyhead._kernels.fwd_sm90.work_descriptor import WHOLE, Tile, order_layout
from anyhead._runtime.gluon import gl, jit
from anyhead._spec import call

UNBOUNDED = gl.constexpr(call.UNBOUNDED)
PARTS = gl.constexpr(1024)  # into which a tile's keys can be cut
SHARED_START, DEALT, SHARED_WHOLE, SHARED_END = map(gl.constexpr, range(4))  # the stages of a program's work
# Flags lie in memory that nobody has cleared. So a raised one holds 64 random bits, until it is wiped.
RAISED = gl.constexpr(0x7FF5_9C3A_7FD1_E64B)


@dataclass(frozen=True)
class Shape:
    k: Head
    v: Head
    sum_edges: tuple[int, ...]  # V's real width, in powers of two
    block_k: int
    warpgroups: int
    stages: int
    q_stages: int
    registers: int  # of a consumer's thread
    producer_registers: int
    biased: bool
    masked: bool
    lift: float
    stretch: int  # in blocks; 0 for sums in one level


class Schedule(NamedTuple):
    """A plane is a batch entry's pack of heads. A section's planes advance together, longest tiles first."""

    pack_bits: Value  # a tile's rows are (query, head) pairs, for 2**pack_bits heads of one group
    slots: Value
    planes: Value
    section: Value
    splits: Value  # of each tile's keys, if there are too few tiles
    dealt: Value  # tiles, or their splits, that are dealt out; the programs share the rest evenly
    share: Value  # of those, in parts: from one tile to under two
    tickets: Value  # if given, a flag and a count: each tile goes to the program that is free first


class Segment(NamedTuple):
    """One launch's blocks. K and V begin with the first; an end of UNBOUNDED makes it the last launch."""

    first: Value
    end: Value


class Work(NamedTuple):
    seqs: Value
    scoring: Value
    mask: Value
    schedule: Value
    handovers: Value
    segment: Value
    lot: Value  # where each warpgroup parks its sums


class Piece(NamedTuple):
    index: Value  # of the tile
    split: Value
    first_part: Value
    end_part: Value


@jit
def piece_at(schedule, stage, index):
    """A share is the end of one tile, perhaps a whole one, and the start of the next. Any may be empty.

    The start comes first and the end last, so a tile has long been handed over when it is needed.
    """
    tile, split, start, end = index, index * 0, index * 0, index * 0 + PARTS
    if schedule.splits > 1:
        tile, split = divided(index, schedule.splits)
        start, end = [divided((split + i) * PARTS, schedule.splits)[0] for i in (0, 1)]
    piece = Piece(tile, split, start, gl.where(index < schedule.dealt, end, 0))
    if stage != DEALT:
        program, shared = gl.program_id(0), (schedule.slots * schedule.planes - schedule.dealt) * PARTS
        low = gl.minimum(program * schedule.share, shared)
        high = gl.minimum((program + 1) * schedule.share, shared)
        inner_low, inner_high = gl.cdiv(low, PARTS) * PARTS, high // PARTS * PARTS
        start = gl.where(stage == SHARED_START, inner_high, gl.where(stage == SHARED_WHOLE, inner_low, low))
        end = gl.where(stage == SHARED_START, high, gl.where(stage == SHARED_WHOLE, inner_high, inner_low))
        piece = Piece(schedule.dealt + start // PARTS, split * 0, start % PARTS, start % PARTS + end - start)
    return piece


@jit
def is_scheduled_from_memory(work):
    return is_sized_in_memory(work.seqs) | given(work.schedule.tickets)


@jit
def open_tickets(schedule):
    if given(schedule.tickets) & (gl.program_id(0) == 0):
        gl.store(schedule.tickets + 1, 0)
        gl.atomic_xchg(schedule.tickets, RAISED, sem="release")


@jit
def next_dealt(schedule, index):
    """The tile that follows this one. A ticket is drawn after each tile, and the last one wipes the flag."""
    if given(schedule.tickets):
        waiting = index < gl.num_programs(0)
        while waiting:
            waiting = gl.atomic_add(schedule.tickets, 0, sem="acquire") != RAISED
        index = gl.atomic_add(schedule.tickets + 1, 1, sem="relaxed").to(gl.int32)
        gl.store(schedule.tickets, 0, index == schedule.dealt - 1)
    return index + gl.num_programs(0)


@jit
def last_token_of(seq, first_token, schedule, shape: gl.constexpr):
    return gl.minimum(first_token + (64 * shape.warpgroups >> schedule.pack_bits), seq.q_len) - 1


@jit
def token_and_head(tile, row, schedule):
    return tile.first_token + (row >> schedule.pack_bits), tile.head + (row & (1 << schedule.pack_bits) - 1)


@jit
def tile_at(work, piece, shape: gl.constexpr):
    """The tile, and the range of its blocks."""
    block_q: gl.constexpr = 64 * shape.warpgroups
    schedule = work.schedule
    section, place = divided(piece.index, schedule.section * schedule.slots)
    first_plane = section * schedule.section
    rank, plane = divided(place, gl.minimum(schedule.section, schedule.planes - first_plane))
    batch, head = divided(first_plane + plane << schedule.pack_bits, work.seqs.q_heads)
    lane = gl.arange(0, 32, order_layout(1))
    seq, first_row = find_ranked_tile(
        work.seqs, batch, rank, schedule.slots, 1 << schedule.pack_bits, lane, block_q
    )
    first_token = first_row >> schedule.pack_bits
    last_token = last_token_of(seq, first_token, schedule, shape)
    first, end = key_blocks(seq, first_token, last_token, work.scoring, shape.block_k)
    first, end = gl.maximum(first, work.segment.first), gl.minimum(end, work.segment.end)
    blocks = gl.maximum(end - first, 0).to(gl.int64)
    takes_over = gl.where(piece.first_part > 0, gl.program_id(0), WHOLE)
    hands_over = gl.where(piece.end_part < PARTS, gl.program_id(0) + 1, WHOLE)
    takes_over = gl.where(work.segment.first > 0, piece.index + 1, takes_over)
    hands_over = gl.where(work.segment.end < UNBOUNDED, piece.index + 1, hands_over)
    takes_over = gl.where(
        schedule.splits > 1, gl.where(work.segment.first > 0, piece.split + 1, WHOLE), takes_over
    )
    hands_over = gl.where(schedule.splits > 1, piece.split + 1, hands_over)
    return (
        Tile(seq, batch, head, first_token, takes_over, hands_over),
        first + (blocks * piece.first_part // PARTS).to(gl.int32),
        first + (blocks * piece.end_part // PARTS).to(gl.int32),
    )


@jit
def next_block(mask, tile, block, end, shape: gl.constexpr):
    """The first block from this one on that the mask does not wholly hide, and whether it hides any of it."""
    if shape.masked:
        states = mask_rows(mask.states, mask, tile.seq, tile.first_token // mask.tokens_per_state, tile.head)
        lane = gl.arange(0, 32, order_layout(1))
        found = 64 + block * 0
        while found == 64:
            state = gl.load(
                states + (block + lane) * mask.states.column_stride, block + lane < end, other=MIXED
            )
            found = gl.min(gl.where(state == HIDDEN, 64, 2 * lane + (state == MIXED)), 0)
            block += found >> 1
        return block, (found & 1 == 1) & (block < end)
    else:
        return block, gl.to_tensor(False)
