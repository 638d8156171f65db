"""A step's loads where TMA cannot bring K and V: the producer's threads copy their rows with cp.async.

Rows in the products' dtype go straight to the step's stage. Any others go to a raw stage as they are stored.
Some steps later, when they have arrived, the producer converts them and only then hands their step on.
"""

from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.kv_cache import key_rows, row_scales_of
from anyhead._kernels.common.lanes import from_lane, lane_layout, lanes
from anyhead._kernels.common.pipeline.cp_async import (
    await_group,
    await_own_copies,
    list_rows,
    listed_rows,
    producer_commit,
    producer_copy_rows,
)
from anyhead._kernels.common.pipeline.tma import producer_acquire
from anyhead._kernels.common.pipeline.tma_rows import (
    await_stage,
    clear_stale_rows,
    find_both,
    head_offset,
    init_barriers,
    load_stored_runs,
    no_runs,
)
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.staged_rows import last_line_of
from anyhead._kernels.fwd_sm90.row_storage import (
    K_LEAD,
    V_ROWS,
    barriers_at,
    convert_chunk,
    list_at,
    raw_at,
    slot_of,
)
from anyhead._kernels.fwd_sm90.tma_steps import load_queries, publish
from anyhead._kernels.fwd_sm90.work_descriptor import FIRST, PAST_END, flags_of, tile_of
from anyhead._runtime.gluon import (
    barrier,
    constexpr_function,
    cp_async,
    cp_async_arrive,
    fence_async_shared,
    gl,
    jit,
)


@constexpr_function
def _copying_layout(columns: int, warps: int):
    lanes = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps, 1], [1, 0])


@jit
def _keys(traits: gl.constexpr):
    return gl.arange(0, traits.block_k, lane_layout(traits.producer_warps))


@jit
def begin_rows(rows, traits: gl.constexpr):
    """The first step has no V. With TMA, it gives where that is found, and the count of its rows."""
    zero = gl.to_tensor(0)
    if traits.raw_run > 0:
        init_barriers(barriers_at(rows, traits), traits.raw_stages, 2 * traits.block_k // traits.raw_run)
        barrier()
        return no_runs(zero), zero
    else:
        list_rows(rows.raw, list_at(rows, zero, 1, traits), _keys(traits) * 0, _keys(traits) < 0)
        return ()


@jit
def _look_up(rows, params, seq, kv_head, block, step, traits: gl.constexpr):
    """Lists the block's rows, and gives their scales. A key that either table lacks is zero in K and in V."""
    k, v = params.caches
    origin, key, scales = block * traits.block_k, _keys(traits), ()
    k_rows, stored = key_rows(k, seq, kv_head, origin, key, key < seq.kv_len - origin, False)
    v_rows, stored_v = key_rows(v, seq, kv_head, origin, key, key < seq.kv_len - origin, False)
    list_rows(rows.raw, list_at(rows, step, 0, traits), k_rows, stored & stored_v)
    list_rows(rows.raw, list_at(rows, step + 1, 1, traits), v_rows, stored & stored_v)
    for i in gl.static_range(2):
        if params.caches[i].row_scales is None:
            scales += (0,)
        else:
            scales += (row_scales_of(params.caches[i], seq, kv_head, origin, key, stored & stored_v),)
    barrier()
    return scales


@jit
def _copy_chunk(rows, listed_at, to, first: gl.constexpr, dim: gl.constexpr, traits: gl.constexpr):
    layout: gl.constexpr = _copying_layout(to.shape[1], traits.producer_warps)
    key = gl.arange(0, traits.block_k, gl.SliceLayout(1, layout))
    column = first + gl.arange(0, to.shape[1], gl.SliceLayout(0, layout))[None, :]
    addresses = listed_rows(rows.raw, listed_at, key)
    starts = gl.multiple_of(addresses.to(gl.pointer_type(to.dtype)), 16)
    cp_async(to, starts[:, None] + column, (addresses != 0)[:, None] & (column < dim), cache_modifier=".cg")


@jit
def _copy(rows, listed_at, head: gl.constexpr, buffers, traits: gl.constexpr):
    for i in gl.static_range(len(buffers)):
        _copy_chunk(rows, listed_at, buffers[i], head.edges[i], head.dim, traits)


@jit
def _hand_on(state, sources, smem, params, stage, step, descriptor, traits: gl.constexpr):
    """Publishes a step whose K and V are there or on their way, and loads a new tile's Q."""
    visits, q_read = state
    flags = flags_of(descriptor)
    full = publish(sources, smem, stage, descriptor, flags, 0, traits)
    if flags & FIRST:
        q_read = (q_read[1], gl.where(step > 0, step - 1, q_read[1]))
        load_queries(sources, smem, full, params, tile_of(descriptor), step, visits, q_read, traits)
        visits += 1
    return visits, q_read


@jit
def _convert(
    state, sources, smem, rows, params, step, load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr
):
    if traits.raw_run > 0:
        turn, raw_stage = divided(step, gl.to_tensor(traits.raw_stages))
        await_stage(barriers_at(rows, traits), raw_stage, turn & 1)
    else:
        await_group(traits.raw_stages - 1)
    descriptor = rows.descriptors.index(slot_of(rows, step)).load(lane_layout(traits.producer_warps))
    if traits.raw_run > 0:
        start, kept = rows.raw.start + raw_at(step, 1, traits), from_lane(descriptor, V_ROWS)
        clear_stale_rows(start, kept, traits.stored[1].pitch, traits.block_k)
    stage = producer_acquire(smem.pipeline, step)
    k, v = matrices(smem.k, stage), matrices(smem.v, stage)
    for i in gl.static_range(len(k)):
        convert_chunk(rows, params.caches[0], step, descriptor, k[i], traits.k.edges[i], 0, load_k, traits)
    for i in gl.static_range(len(v)):
        convert_chunk(rows, params.caches[1], step, descriptor, v[i], traits.v.edges[i], 1, load_v, traits)
    fence_async_shared()
    return _hand_on(state, sources, smem, params, stage, step, descriptor, traits)


@jit
def start_runs(
    state, values, sources, smem, rows, params, seq, kv_head, block, step, descriptor, flags,
    load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    """As `start_rows`, where TMA fills the raw stages. It takes this step's V, and gives the next one's."""
    k, v = params.caches
    tables: gl.constexpr = traits.tables
    keys, next_values = find_both(k, v, seq, kv_head, block, tables, traits.block_k, traits.raw_run)
    if step >= traits.raw_stages:
        state = _convert(state, sources, smem, rows, params, step - traits.raw_stages, load_k, load_v, traits)
    found, full = (keys, values[0]), barriers_at(rows, traits) + 8 * (step % traits.raw_stages)
    lane = lanes(traits.producer_warps)
    for i in gl.static_range(2):
        load_stored_runs(
            rows.raw.start + raw_at(step, i, traits), full, params.caches[i], found[i], True,
            "fwd_sm90", i, traits.stored[i].pitch, traits.block_k, traits.raw_run,
        )  # fmt: skip
        descriptor = gl.where(
            lane == K_LEAD + i, head_offset(params.caches[i], found[i].kv_head) & 15, descriptor
        )
    rows.descriptors.index(slot_of(rows, step)).store(gl.where(lane == V_ROWS, values[1], descriptor))
    return state, (next_values, traits.block_k - flags // PAST_END)


@jit
def start_rows(
    state, sources, smem, rows, params, seq, kv_head, block, step, descriptor,
    load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    """`state` has the count of tiles that were handed on, and `q_read` as `load_queries` takes it."""
    scales = _look_up(rows, params, seq, kv_head, block, step, traits)
    if traits.raw_stages == 0:
        stage = producer_acquire(smem.pipeline, step)
        _copy(rows, list_at(rows, step, 0, traits), gl.constexpr(traits.k), matrices(smem.k, stage), traits)
        _copy(rows, list_at(rows, step, 1, traits), gl.constexpr(traits.v), matrices(smem.v, stage), traits)
        cp_async_arrive(smem.pipeline.full.index(stage))
        state = _hand_on(state, sources, smem, params, stage, step, descriptor, traits)
    else:
        for i in gl.static_range(2):
            _start_raw(rows, params, step, i, traits)
        producer_commit()
        rows.descriptors.index(slot_of(rows, step)).store(descriptor)
        if step >= traits.raw_stages - 1:
            arrived = step - (traits.raw_stages - 1)
            state = _convert(state, sources, smem, rows, params, arrived, load_k, load_v, traits)
        for i in gl.static_range(2):  # so late that the conversion hides their loads
            if params.caches[i].row_scales is not None:
                rows.scales.index(2 * slot_of(rows, step + i) + i).store(scales[i])
    return state


@jit
def _start_raw(rows, params, step, of_v: gl.constexpr, traits: gl.constexpr):
    stored: gl.constexpr = traits.stored[of_v]
    last_line = last_line_of(
        params.caches[of_v], params.seqs, params.seqs.q_heads // params.seqs.group, stored
    )
    offset, listed_at = raw_at(step, of_v, traits), list_at(rows, step, of_v, traits)
    producer_copy_rows(rows.raw, offset, listed_at, last_line, traits.block_k, stored)


@jit
def end_rows(
    state, sources, smem, rows, params, steps,
    load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    """Hands on the steps that are still in the raw stages."""
    if traits.raw_stages > 0:
        for step in range(steps - traits.raw_stages + (traits.raw_run == 0), steps):
            producer_commit()
            if step >= 0:
                state = _convert(state, sources, smem, rows, params, step, load_k, load_v, traits)
    await_own_copies(0)
