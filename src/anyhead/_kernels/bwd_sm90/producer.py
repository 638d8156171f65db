"""Which rows a program of the sm_90 kernel holds and which stream past, and the warp that loads them."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.bwd_portable.dkv import find_keys, query_range
from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.backward.statistics import key_unit, load_statistics, row_places
from anyhead._kernels.common.backward.units import inverse, weight_unit
from anyhead._kernels.common.sequences import divided, find_tile, given, key_blocks, whole_blocks
from anyhead._kernels.fwd_sm90.producer import load_chunks
from anyhead._kernels.fwd_sm90.work_descriptor import order_layout
from anyhead._runtime.gluon import barrier, gl, jit, mbarrier


@dataclass(frozen=True)
class Shape:
    k: Head
    v: Head
    step: int  # rows that stream past at a time
    warpgroups: int
    stages: int
    registers: int  # of a consumer's thread
    producer_registers: int
    of_q: bool
    of_k: bool
    of_v: bool
    stretch: int  # in steps; 0 for sums in one level
    multiplies_in_turn: bool  # with either, one warpgroup's products overlap the others' exponentials
    weighs_in_turn: bool


class Pair(NamedTuple):
    """Something for Q or K, and for the result's gradient or V. Each has a member for each chunk."""

    k: Value
    v: Value


class Ring(NamedTuple):
    held: Value
    streamed: Value
    statistics: Value  # of the queries that stream past
    filled: Value  # for each slot, and for the rows that are held
    freed: Value


class Rows(NamedTuple):
    """One head of one sequence."""

    batch: Value
    head: Value
    start: Value
    length: Value


class Work(NamedTuple):
    seq: Value
    held: Value
    first_row: Value
    streamed: Value  # the first of `heads` heads
    heads: Value
    first: Value  # these four count steps
    end: Value
    whole_first: Value
    whole_end: Value


@jit
def find_work(seqs, scoring, slots, shape: gl.constexpr):
    plane, slot = divided(gl.program_id(0), slots)
    if shape.of_q:
        batch, head = divided(plane, seqs.q_heads)
        seq, token = find_tile(seqs, batch, slots - 1 - slot, 1, 64 * shape.warpgroups)
        last = gl.minimum(token + 64 * shape.warpgroups, seq.q_len) - 1
        steps = key_blocks(seq, token, last, scoring, shape.step) + whole_blocks(
            seq, token, last, scoring, shape.step
        )
        keys = Rows(seq.index, head // seqs.group, seq.kv_start, seq.kv_len)
        return Work(seq, Rows(batch, head, seq.q_start, seq.q_len), token, keys, plane * 0 + 1, *steps)
    else:
        batch, head = divided(plane, seqs.q_heads // seqs.group)
        seq, key = find_keys(seqs, batch, slot, 64 * shape.warpgroups)
        queries = Rows(gl.where(given(seqs.q_starts), 0, batch), head * seqs.group, seq.q_start, seq.q_len)
        steps = query_range(seq, key, scoring, shape.step, 64 * shape.warpgroups)
        return Work(seq, Rows(batch, head, seq.kv_start, seq.kv_len), key, queries, seqs.group, *steps)


@jit
def _load(sources, rows, head, first_row, size: gl.constexpr, to, index, filled, shape: gl.constexpr):
    """Clipped to the sequence, as `descriptors.for_keys` describes. Its last row stands in for none."""
    first_row = gl.minimum(first_row, rows.length - 1)
    count = gl.minimum(rows.length - first_row, size)
    origin = (rows.batch, head, rows.start + first_row + count, size - count)
    load_chunks(sources.k, origin, gl.constexpr(shape.k), to.k, index, filled)
    load_chunks(sources.v, origin, gl.constexpr(shape.v), to.v, index, filled)


@jit
def _folded(shift, factor):
    """The factor joins the shift, which spares a product, unless the shift is too large to keep its bits."""
    folds = (gl.abs(shift) < 256) | (factor == 0)
    return gl.where(folds, shift - gl.log2(factor), shift), gl.where(folds, 1.0, factor)


@jit
def produce(held, streamed, ring, work, seqs, statistics, shape: gl.constexpr):
    row_bytes: gl.constexpr = 2 * (shape.k.edges[-1] + shape.v.edges[-1])
    if work.first < work.end:
        filled = ring.filled.index(shape.stages)
        mbarrier.expect(
            filled, 64 * shape.warpgroups * (row_bytes if len(held.v) > 0 else 2 * shape.k.edges[-1])
        )
        for i in gl.static_range(gl.constexpr(shape.warpgroups)):
            _load(held, work.held, work.held.head, work.first_row + 64 * i, 64, ring.held, i, filled, shape)
    count, rows = work.first * 0, work.streamed
    dtype: gl.constexpr = ring.held.k[0].dtype
    if not shape.of_q:
        unit = key_unit(statistics, seqs, rows.batch, work.seq, rows.head, dtype) * (1 / weight_unit(dtype))
    for head in range(rows.head, rows.head + work.heads):
        for step in range(work.first, work.end):
            slot = count % shape.stages
            if not shape.of_q:
                token = step * shape.step + gl.arange(0, shape.step, order_layout(1))
                shift, factor, delta, correction = load_statistics(
                    statistics, row_places(seqs, rows.batch, work.seq, token, head), token < rows.length
                )
                shift, factor = _folded(shift, factor * (1 / weight_unit(dtype)))
                found = (shift, factor, (delta + correction) * inverse(unit))
            mbarrier.wait(ring.freed.index(slot), count // shape.stages & 1 ^ 1)
            if not shape.of_q:
                for i in gl.static_range(3):
                    ring.statistics.index(3 * slot + i).store(found[i])
                barrier()
            mbarrier.expect(ring.filled.index(slot), shape.step * row_bytes)
            _load(
                streamed,
                rows,
                head,
                step * shape.step,
                shape.step,
                ring.streamed,
                slot,
                ring.filled.index(slot),
                shape,
            )
            count += 1
