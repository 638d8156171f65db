"""The warpgroup that holds most of Q in its registers, and turns each block into weights."""

from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.pack_gqa import query_rows, rows_of
from anyhead._kernels.common.score_options import apply_mask, bias, columns, hide_outside_band
from anyhead._kernels.common.sequences import whole_blocks
from anyhead._kernels.common.sm90.probabilities import lane_sums, rounded_pairs, unpaired
from anyhead._kernels.common.sm90.wgmma import column_parts, per_row, product_layout, row_numbers, zeros
from anyhead._kernels.common.softmax import (
    level_at,
    lift_for,
    natural_peak,
    no_keys_yet,
    raise_level,
    weights_at,
)
from anyhead._kernels.fwd_latent_sm90.storage import (
    DECAYED,
    ENDED,
    WEIGHED,
    WEIGHTS_FREE,
    load_halves,
    load_rest,
    meet,
    pages_of,
    signal,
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
def _square(ring, slot, index: gl.constexpr, shape: gl.constexpr):
    """The slot's columns from 64 × `index` on."""
    half: gl.constexpr = shape.v_dim // 2
    return ring.halves.index(2 * slot + 64 * index // half).slice(64 * index % half, 64, 1)


@jit
def _load_queries(q, ring, work, shape: gl.constexpr):
    """What the registers hold, in squares. They get there by way of the last slot."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    held: gl.constexpr = shape.v_dim // 64 - 1
    rows = rows_of(work.tile, work.seqs, work.grid, gl.arange(0, 64, gl.SliceLayout(1, layout)))
    starts, loaded, squares = query_rows(q, work.tile, rows)[:, None], (), ()
    for i in gl.static_range(held + 2):
        column = 64 * i + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        ok = (column < shape.k_dim) & (work.first < work.end)
        loaded += (gl.load(starts + columns(q, column), ok, other=0.0).to(shape.dtype),)
    for slot in gl.static_range(1, shape.stages - 1):  # after Q, which is needed sooner
        load_halves(ring, slot, work, work.first + slot, shape)
    for i in gl.static_range(held + 2):
        to = _square(ring, shape.stages - 1, i, shape) if i < held else ring.q.index(i - held)
        to.store(loaded[i])
    for i in gl.static_range(held):
        squares += (
            _square(ring, shape.stages - 1, i, shape).load(gl.DotOperandLayout(0, product_layout(64), 2)),
        )
    fence_async_shared()
    barrier()
    load_halves(ring, shape.stages - 1, work, work.first + shape.stages - 1, shape)
    return squares


@jit
def _hand_over(weights, ring, shape: gl.constexpr):
    meet(WEIGHTS_FREE)
    ring.weights.store(unpaired(weights, shape.dtype))
    fence_async_shared()
    signal(WEIGHED)


@jit
def _multiply(q, earlier_weights, ring, step, shape: gl.constexpr):
    """Q·K. The last block's weights are handed over near its end, so their P·V runs during the softmax."""
    slot, scores = step % shape.stages, zeros(64)
    mbarrier.wait(ring.filled.index(slot), step // shape.stages & 1)
    for i in gl.static_range(len(q)):
        scores = warpgroup_mma(
            q[i], _square(ring, slot, i, shape).permute([1, 0]), scores, use_acc=i > 0, is_async=True
        )
    scores = warpgroup_mma(
        ring.q.index(0), _square(ring, slot, len(q), shape).permute([1, 0]), scores, is_async=True
    )
    if shape.k_dim > shape.v_dim:
        mbarrier.wait(ring.filled.index(shape.stages), step & 1)
        scores = warpgroup_mma(ring.q.index(1), ring.rest.permute([1, 0]), scores, is_async=True)
    if step > 0:
        _hand_over(earlier_weights, ring, shape)
    return warpgroup_mma_wait(0, [scores])


@jit
def _with_options(scores, work, scoring, mask, block, is_partial, masked: gl.constexpr, shape: gl.constexpr):
    seq, rows = work.tile.seq, rows_of(work.tile, work.seqs, work.grid, row_numbers(64))
    own, step = column_parts(64)
    origin = block * 64 + own
    if shape.biased or masked:
        scores = bias(scores, work.tile.scale, seq, rows.token, rows.head, origin + step, scoring)
    if masked:
        key = block * 64 + gl.arange(0, 64, step.type.layout)
        scores = apply_mask(
            scores, mask, seq, rows.token, rows.head, key, key < mask.keys.to(gl.int32), scoring
        )
    if shape.paged:
        pages = pages_of(work.pages, seq, block, shape)[0]
        run = anchored(gl.where(gl.min(pages, 0) < 0, 0, 64))
        while run < 64 // shape.run:
            if field_of(pages, run) < 0:
                scores = gl.where((step // shape.run == run)[None, :], float("-inf"), scores)
            run += 1
    if is_partial:
        scores = hide_outside_band(scores, seq, rows.token, origin[None, :], step[None, :], scoring)
    return scores


@jit
def _sweep(state, q, ring, work, scoring, mask, first, end, masked: gl.constexpr, shape: gl.constexpr):
    fused: gl.constexpr = not (shape.biased or masked)
    level, total, rounded = state
    tile, seq = work.tile, work.tile.seq
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, 64)
    for block in range(first, end):
        step = block - work.first
        scores = _multiply(q, rounded, ring, step, shape)
        barrier()
        load_rest(ring, work, block + 1, shape)
        is_partial = (block < whole_first) | (block >= whole_end)
        scores = _with_options(scores, work, scoring, mask, block, is_partial, masked, shape)
        level, decay = raise_level(scores, level, tile.scale, fused, lift_for(shape.dtype))
        ring.per_row.index(step & 1).store(decay)
        signal(DECAYED + (step & 1))
        weights = weights_at(scores, level, fused)
        total, rounded = (
            total * per_row(decay, total) + lane_sums(weights),
            rounded_pairs(weights, shape.dtype),
        )
    return level, total, rounded


@jit
def score(queries, ring, work, scoring, mask, shape: gl.constexpr):
    q = _load_queries(queries, ring, work, shape)
    level = no_keys_yet(gl.zeros_like(row_numbers(64), dtype=gl.float32))
    state = (level, lane_sums(zeros(64)), rounded_pairs(zeros(64), shape.dtype))
    level, total, rounded = _sweep(
        state, q, ring, work, scoring, mask, work.first, work.unclear, False, shape
    )
    peak = natural_peak(level, work.tile.scale, not shape.biased)
    if shape.masked:  # a loop of its own, since it is short of registers
        state = (level_at(peak, None, False, 0.0), total, rounded)
        level, total, rounded = _sweep(
            state, q, ring, work, scoring, mask, work.unclear, work.end, True, shape
        )
        peak = natural_peak(level, None, False)
    if work.first < work.end:
        _hand_over(rounded, ring, shape)
    ring.per_row.index(2).store(peak)
    ring.per_row.index(3).store(gl.sum(total, 1))
    signal(ENDED)
