"""The warpgroup that holds most of Q in its registers, and turns each block of K into P."""

from anyhead._kernels.common.arguments import columns, max_offset_for
from anyhead._kernels.common.arithmetic import rounded_pairs, unpaired
from anyhead._kernels.common.block_range import is_at_edge
from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.pack_gqa import query_rows, rows_of
from anyhead._kernels.common.pipeline.tma import consumer_wait
from anyhead._kernels.common.score_options import Coords, apply_score_options, read_dense_mask
from anyhead._kernels.common.sm90.named_barriers import named_arrive, named_sync
from anyhead._kernels.common.sm90.pages import without_missing_pages
from anyhead._kernels.common.sm90.wgmma import column_parts, product_layout, row_numbers, zeros
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    probabilities,
    row_max_at,
    update_row_max,
)
from anyhead._kernels.fwd_latent_sm90.storage import (
    P_EMPTY,
    P_FULL,
    RESCALE_FULL,
    REST_EMPTY,
    STATS_FULL,
    load_halves,
)
from anyhead._runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@jit
def _square(smem, stage, index: gl.constexpr, traits: gl.constexpr):
    """The stage's columns from 64 × `index` on."""
    half: gl.constexpr = traits.v_dim // 2
    return smem.halves.index(2 * stage + 64 * index // half).slice(64 * index % half, 64, 1)


@jit
def _load_queries(q, smem, work, traits: gl.constexpr):
    """The part of Q that stays in registers, in squares of 64 columns. It passes through the last stage."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    held: gl.constexpr = traits.v_dim // 64 - 1
    rows = rows_of(work.tile, work.seqs, work.grid, gl.arange(0, 64, gl.SliceLayout(1, layout)))
    starts, loaded, squares = query_rows(q, work.tile, rows)[:, None], (), ()
    for i in gl.static_range(held + 2):
        column = 64 * i + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        ok = (column < traits.k_dim) & (work.blocks.first < work.blocks.end)
        loaded += (gl.load(starts + columns(q, column), ok, other=0.0).to(traits.dtype),)
    for stage in gl.static_range(1, traits.stages - 1):  # after Q, which is needed sooner
        load_halves(smem, stage, work, work.blocks.first + stage, traits)
    for i in gl.static_range(held + 2):
        to = _square(smem, traits.stages - 1, i, traits) if i < held else smem.q.index(i - held)
        to.store(loaded[i])
    for i in gl.static_range(held):
        squares += (
            _square(smem, traits.stages - 1, i, traits).load(gl.DotOperandLayout(0, product_layout(64), 2)),
        )
    fence_async_shared()
    barrier()
    load_halves(smem, traits.stages - 1, work, work.blocks.first + traits.stages - 1, traits)
    return squares


@jit
def _store_p(p, smem, traits: gl.constexpr):
    named_sync(P_EMPTY, 3)
    smem.p.store(unpaired(p, traits.dtype))
    fence_async_shared()
    named_arrive(P_FULL, 3)


@jit
def _multiply(q, previous_p, smem, step, traits: gl.constexpr):
    """Q·K. It stores the previous block's P while the last products run."""
    stage, scores = consumer_wait(smem.pipeline, step), zeros(64)
    for i in gl.static_range(len(q)):
        scores = warpgroup_mma(
            q[i], _square(smem, stage, i, traits).permute([1, 0]), scores, use_acc=i > 0, is_async=True
        )
    scores = warpgroup_mma(
        smem.q.index(0), _square(smem, stage, len(q), traits).permute([1, 0]), scores, is_async=True
    )
    if traits.k_dim > traits.v_dim:
        consumer_wait(smem.rest_pipeline, step)
        scores = warpgroup_mma(smem.q.index(1), smem.rest.permute([1, 0]), scores, is_async=True)
    if step > 0:
        _store_p(previous_p, smem, traits)
    return warpgroup_mma_wait(0, [scores])


@jit
def _with_options(scores, work, scoring, mask, block, masked: gl.constexpr, traits: gl.constexpr):
    seq, rows = work.tile.seq, rows_of(work.tile, work.seqs, work.grid, row_numbers(64))
    own, step = column_parts(64)
    key = block * 64 + gl.arange(0, 64, step.type.layout)
    at = Coords(seq, rows.token, rows.head, key, (block * 64 + own)[None, :], step[None, :], block * 64)
    scores = apply_score_options(
        scores, work.tile.scale, scoring, at, traits.biased or masked,
        mask, masked, read_dense_mask, is_at_edge(work.blocks, block),
    )  # fmt: skip
    if work.pages is not None and work.lacks_pages:
        scores = without_missing_pages(scores, work.pages, seq, block)
    return scores


@jit
def _mainloop(state, q, smem, work, scoring, mask, first, end, masked: gl.constexpr, traits: gl.constexpr):
    fused: gl.constexpr = not (traits.biased or masked)
    row_max, row_sum, rounded = state
    for block in range(first, end):
        step = block - work.blocks.first
        scores = _multiply(q, rounded, smem, step, traits)
        if traits.k_dim > traits.v_dim and block + 1 < work.blocks.end:
            named_arrive(REST_EMPTY, 2)
        scores = _with_options(scores, work, scoring, mask, block, masked, traits)
        row_max, rescale = update_row_max(
            scores, row_max, work.tile.scale, fused, max_offset_for(traits.dtype)
        )
        smem.per_row.index(step & 1).store(rescale)
        named_arrive(RESCALE_FULL + (step & 1), 3)
        p = probabilities(scores, row_max, fused)
        row_sum, rounded = (
            row_sum * per_row(rescale, row_sum) + lane_sums(p),
            rounded_pairs(p, traits.dtype),
        )
    return row_max, row_sum, rounded


@jit
def qk_warpgroup(queries, smem, work, scoring, mask, traits: gl.constexpr):
    q = _load_queries(queries, smem, work, traits)
    row_max = init_row_max(gl.zeros_like(row_numbers(64), dtype=gl.float32))
    state = (row_max, lane_sums(zeros(64)), rounded_pairs(zeros(64), traits.dtype))
    row_max, row_sum, rounded = _mainloop(
        state, q, smem, work, scoring, mask, work.blocks.first, work.first_partial, False, traits
    )
    max_score = max_logit_of(row_max, work.tile.scale, not traits.biased)
    if traits.masked:  # a second loop, since masking leaves too few registers for the fast one
        state = (row_max_at(max_score, None, False, 0.0), row_sum, rounded)
        row_max, row_sum, rounded = _mainloop(
            state, q, smem, work, scoring, mask, work.first_partial, work.blocks.end, True, traits
        )
        max_score = max_logit_of(row_max, None, False)
    if work.blocks.first < work.blocks.end:
        _store_p(rounded, smem, traits)
    smem.per_row.index(2).store(max_score)
    smem.per_row.index(3).store(gl.sum(row_sum, 1))
    named_arrive(STATS_FULL, 3)
