"""The warpgroup that holds most of Q in its registers, and turns each block into weights."""

from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.pack_gqa import query_rows, rows_of
from anyhead._kernels.common.score_options import apply_mask, bias, columns, mask_window
from anyhead._kernels.common.sequences import whole_blocks
from anyhead._kernels.common.sm90.probabilities import lane_sums, rounded_pairs, unpaired
from anyhead._kernels.common.sm90.wgmma import column_parts, per_row, product_layout, row_numbers, zeros
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    max_offset_for,
    probabilities,
    row_max_at,
    update_row_max,
)
from anyhead._kernels.fwd_latent_sm90.storage import (
    P_EMPTY,
    P_FULL,
    RESCALE_FULL,
    STATS_FULL,
    load_halves,
    load_rest,
    named_arrive,
    named_sync,
    pages_of,
)
from anyhead._kernels.fwd_sm90.work_descriptor import field_of
from anyhead._runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@jit
def _square(smem, stage, index: gl.constexpr, traits: gl.constexpr):
    """The slot's columns from 64 × `index` on."""
    half: gl.constexpr = traits.v_dim // 2
    return smem.halves.index(2 * stage + 64 * index // half).slice(64 * index % half, 64, 1)


@jit
def _load_queries(q, smem, work, traits: gl.constexpr):
    """What the registers hold, in squares. They get there by way of the last slot."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    held: gl.constexpr = traits.v_dim // 64 - 1
    rows = rows_of(work.tile, work.seqs, work.grid, gl.arange(0, 64, gl.SliceLayout(1, layout)))
    starts, loaded, squares = query_rows(q, work.tile, rows)[:, None], (), ()
    for i in gl.static_range(held + 2):
        column = 64 * i + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        ok = (column < traits.k_dim) & (work.first < work.end)
        loaded += (gl.load(starts + columns(q, column), ok, other=0.0).to(traits.dtype),)
    for stage in gl.static_range(1, traits.stages - 1):  # after Q, which is needed sooner
        load_halves(smem, stage, work, work.first + stage, traits)
    for i in gl.static_range(held + 2):
        to = _square(smem, traits.stages - 1, i, traits) if i < held else smem.q.index(i - held)
        to.store(loaded[i])
    for i in gl.static_range(held):
        squares += (
            _square(smem, traits.stages - 1, i, traits).load(gl.DotOperandLayout(0, product_layout(64), 2)),
        )
    fence_async_shared()
    barrier()
    load_halves(smem, traits.stages - 1, work, work.first + traits.stages - 1, traits)
    return squares


@jit
def _store_p(p, smem, traits: gl.constexpr):
    named_sync(P_EMPTY)
    smem.p.store(unpaired(p, traits.dtype))
    fence_async_shared()
    named_arrive(P_FULL)


@jit
def _multiply(q, previous_p, smem, step, traits: gl.constexpr):
    """Q·K. The last block's weights are handed over near its end, so their P·V runs during the softmax."""
    stage, scores = step % traits.stages, zeros(64)
    mbarrier.wait(smem.full.index(stage), step // traits.stages & 1)
    for i in gl.static_range(len(q)):
        scores = warpgroup_mma(
            q[i], _square(smem, stage, i, traits).permute([1, 0]), scores, use_acc=i > 0, is_async=True
        )
    scores = warpgroup_mma(
        smem.q.index(0), _square(smem, stage, len(q), traits).permute([1, 0]), scores, is_async=True
    )
    if traits.k_dim > traits.v_dim:
        mbarrier.wait(smem.full.index(traits.stages), step & 1)
        scores = warpgroup_mma(smem.q.index(1), smem.rest.permute([1, 0]), scores, is_async=True)
    if step > 0:
        _store_p(previous_p, smem, traits)
    return warpgroup_mma_wait(0, [scores])


@jit
def _with_options(scores, work, scoring, mask, block, is_partial, masked: gl.constexpr, traits: gl.constexpr):
    seq, rows = work.tile.seq, rows_of(work.tile, work.seqs, work.grid, row_numbers(64))
    own, step = column_parts(64)
    origin = block * 64 + own
    if traits.biased or masked:
        scores = bias(scores, work.tile.scale, seq, rows.token, rows.head, origin + step, scoring)
    if masked:
        key = block * 64 + gl.arange(0, 64, step.type.layout)
        scores = apply_mask(
            scores, mask, seq, rows.token, rows.head, key, key < mask.keys.to(gl.int32), scoring
        )
    if traits.paged:
        pages = pages_of(work.pages, seq, block, traits)[0]
        run = anchored(gl.where(gl.min(pages, 0) < 0, 0, 64))
        while run < 64 // traits.run:
            if field_of(pages, run) < 0:
                scores = gl.where((step // traits.run == run)[None, :], float("-inf"), scores)
            run += 1
    if is_partial:
        scores = mask_window(scores, seq, rows.token, origin[None, :], step[None, :], scoring)
    return scores


@jit
def _mainloop(state, q, smem, work, scoring, mask, first, end, masked: gl.constexpr, traits: gl.constexpr):
    fused: gl.constexpr = not (traits.biased or masked)
    row_max, row_sum, rounded = state
    tile, seq = work.tile, work.tile.seq
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, 64)
    for block in range(first, end):
        step = block - work.first
        scores = _multiply(q, rounded, smem, step, traits)
        barrier()
        load_rest(smem, work, block + 1, traits)
        is_partial = (block < whole_first) | (block >= whole_end)
        scores = _with_options(scores, work, scoring, mask, block, is_partial, masked, traits)
        row_max, rescale = update_row_max(scores, row_max, tile.scale, fused, max_offset_for(traits.dtype))
        smem.per_row.index(step & 1).store(rescale)
        named_arrive(RESCALE_FULL + (step & 1))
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
        state, q, smem, work, scoring, mask, work.first, work.first_partial, False, traits
    )
    max_score = max_logit_of(row_max, work.tile.scale, not traits.biased)
    if traits.masked:  # a loop of its own, since it is short of registers
        state = (row_max_at(max_score, None, False, 0.0), row_sum, rounded)
        row_max, row_sum, rounded = _mainloop(
            state, q, smem, work, scoring, mask, work.first_partial, work.end, True, traits
        )
        max_score = max_logit_of(row_max, None, False)
    if work.first < work.end:
        _store_p(rounded, smem, traits)
    smem.per_row.index(2).store(max_score)
    smem.per_row.index(3).store(gl.sum(row_sum, 1))
    named_arrive(STATS_FULL)
