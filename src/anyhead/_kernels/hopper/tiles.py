"""The order of the work. The producer and the consumers each walk it, and so agree without talking."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.arguments import Head, Value
from anyhead._kernels.hopper.gluon import gl, jit
from anyhead._kernels.masks.kernel import HIDDEN
from anyhead._kernels.parts.scores import mask_rows
from anyhead._kernels.parts.sequences import find_tile, key_blocks


@dataclass(frozen=True)
class Shape:
    k: Head
    v: Head
    block_k: int
    warpgroups: int
    stages: int
    q_in_registers: bool
    q_stages: int
    take_turns: bool
    late_wait: bool
    v_in_k: bool
    biased: bool
    masked: bool


class Schedule(NamedTuple):
    """A plane is one head of one batch entry. A section's planes advance together, longest tiles first."""

    slots: Value
    planes: Value
    section: Value


class Work(NamedTuple):
    seqs: Value
    scoring: Value
    mask: Value
    schedule: Value


class Tile(NamedTuple):
    seq: Value
    batch: Value
    head: Value
    first_token: Value
    first_block: Value
    end_block: Value


@jit
def tile_count(work):
    return work.schedule.slots * work.schedule.planes


@jit
def tile_at(work, index, shape: gl.constexpr):
    block_q: gl.constexpr = 64 * shape.warpgroups
    schedule = work.schedule
    first_plane = index // (schedule.section * schedule.slots) * schedule.section
    planes = gl.minimum(schedule.section, schedule.planes - first_plane)
    place = index - first_plane * schedule.slots
    slot, plane = schedule.slots - 1 - place // planes, first_plane + place % planes
    batch, head = plane // work.seqs.q_heads, plane % work.seqs.q_heads
    seq, first_token = find_tile(work.seqs, batch, slot, 1, block_q)
    last_token = gl.minimum(first_token + block_q, seq.q_len) - 1
    first_block, end_block = key_blocks(seq, first_token, last_token, work.scoring, shape.block_k)
    return Tile(seq, batch, head, first_token, first_block, end_block)


@jit
def block_state(mask, tile, block):
    states = mask_rows(mask.states, mask, tile.seq, tile.first_token // mask.tokens_per_state, tile.head)
    return gl.load(states + block * mask.states.column_stride, block < tile.end_block, other=HIDDEN + 1)


@jit
def next_block(work, tile, block, shape: gl.constexpr):
    """The first block from this one on that the mask does not wholly hide."""
    if shape.masked:
        while block_state(work.mask, tile, block) == HIDDEN:
            block += 1
    return block
