"""Which rows a CTA holds and which stream past, and the warp that loads them."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.backward.passes import query_statistics
from anyhead._kernels.common.backward.statistics import key_unit
from anyhead._kernels.common.lanes import lane_layout
from anyhead._kernels.common.pipeline.tma import producer_acquire, producer_expect
from anyhead._kernels.common.sm90.tma_loads import clipped_origin, load_chunks
from anyhead._runtime.gluon import barrier, gl, jit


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


class BwdStorage(NamedTuple):
    held: Value
    streamed: Value
    statistics: Value  # of the queries that stream past
    held_pipeline: Value  # of one stage
    pipeline: Value


@jit
def _load(sources, rows, head, first_row, size: gl.constexpr, to, index, full, traits: gl.constexpr):
    """A block past the sequence's end loads its last row, since TMA needs at least one."""
    first_row = gl.minimum(first_row, rows.length - 1)
    count = gl.minimum(rows.length - first_row, size)
    origin = clipped_origin(rows.batch, head, rows.start + first_row, count, size)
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
    if work.steps.first < work.steps.end:
        full = producer_expect(
            smem.held_pipeline,
            0,
            64 * traits.warpgroups * (row_bytes if len(held.v) > 0 else 2 * traits.k.edges[-1]),
        )
        for i in gl.static_range(gl.constexpr(traits.warpgroups)):
            _load(held, work.held, work.held.head, work.first_row + 64 * i, 64, smem.held, i, full, traits)
    count, rows = work.steps.first * 0, work.streamed
    dtype: gl.constexpr = smem.held.k[0].dtype
    if not traits.of_q:
        unit = key_unit(statistics, seqs, rows.batch, work.seq, rows.head, dtype)
    for head in range(rows.head, rows.head + work.heads):
        for step in range(work.steps.first, work.steps.end):
            if not traits.of_q:
                token = step * traits.step + gl.arange(0, traits.step, lane_layout(1))
                shift, factor, delta = query_statistics(statistics, seqs, work, head, token, unit, dtype)
                shift, factor = _folded(shift, factor)
                found = (shift, factor, delta)
            stage = producer_acquire(smem.pipeline, count)
            if not traits.of_q:
                for i in gl.static_range(3):
                    smem.statistics.index(3 * stage + i).store(found[i])
                barrier()
            full = producer_expect(smem.pipeline, stage, traits.step * row_bytes)
            _load(streamed, rows, head, step * traits.step, traits.step, smem.streamed, stage, full, traits)
            count += 1
