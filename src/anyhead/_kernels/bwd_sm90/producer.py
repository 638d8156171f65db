"""The warp that draws the tiles, walks through their steps, and loads the rows."""

from anyhead._kernels.bwd_sm90.layout import AT_EDGE, DONE, IDLE, LAST, MASKED, PAST_END
from anyhead._kernels.bwd_sm90.scores import block_kinds
from anyhead._kernels.common.arguments import mask_row_of
from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.backward.passes import find_work, query_statistics
from anyhead._kernels.common.backward.single_pass import is_known_exact, shared_unit
from anyhead._kernels.common.backward.statistics import key_unit
from anyhead._kernels.common.block_range import Walk, is_at_edge, walk_from, walk_on
from anyhead._kernels.common.block_summary import EMPTY
from anyhead._kernels.common.dropout import row_seeds
from anyhead._kernels.common.lanes import lane_layout, lanes, with_fields
from anyhead._kernels.common.pipeline.tma import producer_acquire, producer_expect, producer_pass_on
from anyhead._kernels.common.sm90.squares import warpgroup_lanes, with_square_kinds
from anyhead._kernels.common.sm90.tma_loads import clipped_origin, load_chunks
from anyhead._kernels.common.softmax import LN_2
from anyhead._runtime.gluon import barrier, gl, jit, tma_load


@jit
def _load(sources, rows, head, first_row, size: gl.constexpr, to, index, full, traits: gl.constexpr):
    """A block past the sequence's end loads its last row, since TMA needs at least one."""
    first_row = gl.minimum(first_row, rows.length - 1)
    count = gl.minimum(rows.length - first_row, size)
    origin = clipped_origin(rows.batch, head, rows.start + first_row, count, size)
    load_chunks(sources.k, origin, gl.constexpr(traits.k), to.k, index, full)
    load_chunks(sources.v, origin, gl.constexpr(traits.v), to.v, index, full)


@jit
def _load_held(held, smem, work, visit, traits: gl.constexpr):
    row_bytes: gl.constexpr = 2 * (traits.k.edges[-1] + traits.v.edges[-1])
    stage = producer_acquire(smem.held_pipeline, visit)
    full = producer_expect(smem.held_pipeline, stage, 64 * traits.warpgroups * row_bytes)
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        index = stage * traits.warpgroups + i
        _load(held, work.held, work.held.head, work.first_row + 64 * i, 64, smem.held, index, full, traits)


@jit
def _step_at(work, number):
    """The last block comes first, with all its heads. So a head's tiles of keys go one way, in step."""
    back, member = divided(number, work.heads)
    return work.steps.end - 1 - back, work.streamed.head + member


@jit
def _corner(work, block, head, traits: gl.constexpr):
    """A step's query head, first token and first key."""
    if traits.holds_queries:
        return work.held.head, work.first_row, block * traits.step
    else:
        return head, block * traits.step, work.first_row


@jit
def _step_kinds(context, own, traits: gl.constexpr):
    work, params, split, splits, count = context
    block, head = _step_at(work, split + gl.minimum(own, count - 1) * splits)
    return gl.where(
        own < count, block_kinds(params.mask, work.seq, *_corner(work, block, head, traits), traits), EMPTY
    )


@jit
def _walk_on(walk, work, params, split, splits, count, traits: gl.constexpr):
    """It counts the split's own steps."""
    if traits.masked:
        return walk_on(walk, _step_kinds, (work, params, split, splits, count), count, lanes(1), traits)
    else:
        return Walk(walk.unread, walk.is_partial, walk.live, walk.partial, walk.unread + 1)


@jit
def _with_kinds(descriptor, params, work, block, head, traits: gl.constexpr):
    head, token, key = _corner(work, block, head, traits)
    row = 64 * warpgroup_lanes(descriptor, traits.warpgroups)
    token, key = (token + row, key) if traits.holds_queries else (token, key + row)
    return with_square_kinds(descriptor, params.mask, work.seq, token, head, key)


@jit
def _folded(shift, factor, traits: gl.constexpr):
    """The factor joins the shift, which spares a product, unless the shift is too large to keep its bits."""
    folds = (gl.abs(shift) < 256) | (factor == 0)
    folded = shift - gl.log2(factor) * (LN_2 if traits.biased else 1.0)
    return gl.where(folds, folded, shift), gl.where(folds, 1.0, factor)


@jit
def _statistics(params, work, block, head, unit, dtype: gl.constexpr, traits: gl.constexpr):
    token = block * traits.step + gl.arange(0, traits.step, lane_layout(1))
    shift, factor, delta = query_statistics(params.statistics, params.seqs, work, head, token, unit, dtype)
    found = _folded(shift, factor, traits) + (delta,)
    if traits.drops:
        seeds = row_seeds(params.dropout, params.seqs, work.streamed.batch, work.seq, token, head)
        found += (seeds[0].to(gl.float32, bitcast=True), seeds[1].to(gl.float32, bitcast=True))
    return found


@jit
def _load_step(streamed, masks, smem, mask, work, stage, block, head, is_partial, traits: gl.constexpr):
    size: gl.constexpr = 2 * traits.step * (traits.k.edges[-1] + traits.v.edges[-1])
    brings_mask = len(masks) > 0 and is_partial
    full = producer_expect(smem.pipeline, stage, size, not brings_mask)
    if len(masks) > 0 and is_partial:
        producer_expect(smem.pipeline, stage, size + traits.warpgroups * masks[0].block_type.nbytes)
        q_head, token, key = _corner(work, block, head, traits)
        for i in gl.static_range(gl.constexpr(traits.warpgroups)):
            row = mask_row_of(mask, work.seq, token + 64 * i * traits.holds_queries)
            origin = (
                work.seq.index % mask.batches,
                q_head % mask.heads,
                row,
                key + 64 * i * (not traits.holds_queries),
            )
            tma_load(masks[0], origin, full, smem.mask[0].index(stage * traits.warpgroups + i))
    _load(streamed, work.streamed, head, block * traits.step, traits.step, smem.streamed, stage, full, traits)


@jit
def _send_flags(smem, count, descriptor, flags):
    stage = producer_acquire(smem.pipeline, count)
    smem.descriptors.index(stage).store(with_fields(descriptor, 0, (flags,)))
    producer_pass_on(smem.pipeline, stage)


@jit
def _unit_of(params, work, dtype: gl.constexpr, traits: gl.constexpr):
    if traits.holds_queries:
        return gl.to_tensor(1.0)
    elif params.single is None:
        return key_unit(
            params.statistics, params.seqs, work.streamed.batch, work.seq, work.streamed.head, dtype
        )
    else:
        return shared_unit(params.single, params.seqs, work.seq, work.held.head, dtype)


@jit
def produce(held, streamed, masks, smem, params, traits: gl.constexpr):
    dtype: gl.constexpr = smem.held.k[0].dtype
    grid, count, visits = params.grid, gl.to_tensor(0), gl.to_tensor(0)
    item = gl.atomic_add(params.tile_counter, 1, sem="relaxed")
    whole = params.whole_tiles
    while item < whole + (grid.tiles * grid.heads * grid.batches - whole) * params.splits:
        splits = gl.where(item < whole, 1, params.splits)
        index, split = divided(item + whole * (splits - 1), splits)
        work = find_work(
            params.seqs,
            params.scoring,
            grid,
            index,
            64 * traits.warpgroups,
            traits.step,
            traits.holds_queries,
        )
        unit, steps = (
            _unit_of(params, work, dtype, traits),
            gl.maximum(work.steps.end - work.steps.first, 0) * work.heads,
        )
        if params.single is not None:
            steps = gl.where(is_known_exact(params.single, params.seqs, work.seq, work.held.head), 0, steps)
        steps = divided(steps + splits - 1 - split, splits)[0]
        own = (
            work.held.batch,
            work.held.head,
            work.first_row,
            index - whole,
            split,
            unit.to(gl.int32, bitcast=True),
        )
        descriptor = with_fields(lanes(1), 3, work.seq[:] + own)
        walk = _walk_on(walk_from(split * 0), work, params, split, splits, steps, traits)
        if walk.block < steps:
            _load_held(held, smem, work, visits, traits)
            visits += 1
        else:
            _send_flags(smem, count, descriptor, IDLE)
            count += 1
        while walk.block < steps:
            block, head = _step_at(work, split + walk.block * splits)
            is_partial = walk.is_partial
            found = (
                () if traits.holds_queries else _statistics(params, work, block, head, unit, dtype, traits)
            )
            walk = _walk_on(walk, work, params, split, splits, steps, traits)
            flags = (
                (walk.block >= steps) * LAST + is_at_edge(work.steps, block) * AT_EDGE + is_partial * MASKED
            )
            flags += (work.first_row + 64 * traits.warpgroups > work.held.length) * PAST_END
            if traits.by_squares and is_partial:
                descriptor = _with_kinds(descriptor, params, work, block, head, traits)
            stage = producer_acquire(smem.pipeline, count)
            smem.descriptors.index(stage).store(with_fields(descriptor, 0, (flags, block, head)))
            for i in gl.static_range(len(found)):
                smem.statistics.index(traits.statistics * stage + i).store(found[i])
            barrier()
            _load_step(streamed, masks, smem, params.mask, work, stage, block, head, is_partial, traits)
            count += 1
        item = gl.atomic_add(params.tile_counter, 1, sem="relaxed")
    _send_flags(smem, count, lanes(1), DONE)
