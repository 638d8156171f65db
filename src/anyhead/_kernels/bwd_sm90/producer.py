"""Which rows a program of the sm_90 kernel holds and which stream past, and the warp that loads them."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.bwd_portable.dkv import find_keys, query_range
from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.backward.statistics import key_unit, load_statistics, row_places
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.sequences import divided, find_tile, given, key_blocks, whole_blocks
from anyhead._kernels.fwd_sm90.producer import load_chunks
from anyhead._kernels.fwd_sm90.work_descriptor import lane_layout
from anyhead._runtime.gluon import barrier, gl, jit, mbarrier


@dataclass(frozen=True)
class BwdSm90Traits:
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
    promote_every: int  # in steps; 0 for sums in one level
    ping_pongs_mma: bool  # with either, one warpgroup's products overlap the others' exponentials
    ping_pongs_exp: bool


class Pair(NamedTuple):
    """Something for Q or K, and for the result's gradient or V. Each has a member for each chunk."""

    k: Value
    v: Value


class BwdStorage(NamedTuple):
    held: Value
    streamed: Value
    statistics: Value  # of the queries that stream past
    full: Value  # for each slot, and for the rows that are held
    empty: Value


class Rows(NamedTuple):
    """One head of one sequence."""

    batch: Value
    head: Value
    start: Value
    length: Value


class BwdWork(NamedTuple):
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
def find_work(seqs, scoring, m_tiles, traits: gl.constexpr):
    plane, stage = divided(gl.program_id(0), m_tiles)
    if traits.of_q:
        batch, head = divided(plane, seqs.q_heads)
        seq, token = find_tile(seqs, batch, m_tiles - 1 - stage, 1, 64 * traits.warpgroups)
        last = gl.minimum(token + 64 * traits.warpgroups, seq.q_len) - 1
        steps = key_blocks(seq, token, last, scoring, traits.step) + whole_blocks(
            seq, token, last, scoring, traits.step
        )
        keys = Rows(seq.index, head // seqs.group, seq.kv_start, seq.kv_len)
        return BwdWork(seq, Rows(batch, head, seq.q_start, seq.q_len), token, keys, plane * 0 + 1, *steps)
    else:
        batch, head = divided(plane, seqs.q_heads // seqs.group)
        seq, key = find_keys(seqs, batch, stage, 64 * traits.warpgroups)
        queries = Rows(gl.where(given(seqs.q_starts), 0, batch), head * seqs.group, seq.q_start, seq.q_len)
        steps = query_range(seq, key, scoring, traits.step, 64 * traits.warpgroups)
        return BwdWork(seq, Rows(batch, head, seq.kv_start, seq.kv_len), key, queries, seqs.group, *steps)


@jit
def _load(sources, rows, head, first_row, size: gl.constexpr, to, index, full, traits: gl.constexpr):
    """Clipped to the sequence, as `descriptors.for_keys` describes. Its last row stands in for none."""
    first_row = gl.minimum(first_row, rows.length - 1)
    count = gl.minimum(rows.length - first_row, size)
    origin = (rows.batch, head, rows.start + first_row + count, size - count)
    load_chunks(sources.k, origin, gl.constexpr(traits.k), to.k, index, full)
    load_chunks(sources.v, origin, gl.constexpr(traits.v), to.v, index, full)


@jit
def _folded(shift, factor):
    """The factor joins the shift, which spares a product, unless the shift is too large to keep its bits."""
    folds = (gl.abs(shift) < 256) | (factor == 0)
    return gl.where(folds, shift - gl.log2(factor), shift), gl.where(folds, 1.0, factor)


@jit
def produce(held, streamed, smem, work, seqs, statistics, traits: gl.constexpr):
    row_bytes: gl.constexpr = 2 * (traits.k.edges[-1] + traits.v.edges[-1])
    if work.first < work.end:
        full = smem.full.index(traits.stages)
        mbarrier.expect(
            full, 64 * traits.warpgroups * (row_bytes if len(held.v) > 0 else 2 * traits.k.edges[-1])
        )
        for i in gl.static_range(gl.constexpr(traits.warpgroups)):
            _load(held, work.held, work.held.head, work.first_row + 64 * i, 64, smem.held, i, full, traits)
    count, rows = work.first * 0, work.streamed
    dtype: gl.constexpr = smem.held.k[0].dtype
    if not traits.of_q:
        unit = key_unit(statistics, seqs, rows.batch, work.seq, rows.head, dtype) * (1 / p_unit(dtype))
    for head in range(rows.head, rows.head + work.heads):
        for step in range(work.first, work.end):
            stage = count % traits.stages
            if not traits.of_q:
                token = step * traits.step + gl.arange(0, traits.step, lane_layout(1))
                shift, factor, delta, correction = load_statistics(
                    statistics, row_places(seqs, rows.batch, work.seq, token, head), token < rows.length
                )
                shift, factor = _folded(shift, factor * (1 / p_unit(dtype)))
                found = (shift, factor, (delta + correction) * inverse(unit))
            mbarrier.wait(smem.empty.index(stage), count // traits.stages & 1 ^ 1)
            if not traits.of_q:
                for i in gl.static_range(3):
                    smem.statistics.index(3 * stage + i).store(found[i])
                barrier()
            mbarrier.expect(smem.full.index(stage), traits.step * row_bytes)
            _load(
                streamed,
                rows,
                head,
                step * traits.step,
                traits.step,
                smem.streamed,
                stage,
                smem.full.index(stage),
                traits,
            )
            count += 1
