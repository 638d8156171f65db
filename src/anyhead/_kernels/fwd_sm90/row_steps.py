"""A step's loads where TMA cannot bring K and V: the producer's threads copy their rows with cp.async.

Rows in the products' dtype go straight to the step's stage. Any others go to a raw stage as they are stored.
Some steps later, when they have arrived, the producer converts them and only then hands their step on.

Each step has a slot with its descriptor, and the addresses and scales of its K and of its V.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored, divided
from anyhead._kernels.common.kv_cache import key_rows, row_scales_of
from anyhead._kernels.common.lanes import from_lane, lane_layout, lanes
from anyhead._kernels.common.pipeline.cp_async import (
    await_group,
    await_own_copies,
    list_rows,
    listed_rows,
    make_cp_async_pipeline,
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
from anyhead._kernels.common.staged_rows import decoded, doublings, last_line_of, layout_of_keys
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

# With TMA, spare lanes of a step's descriptor have its leads, and the count of its V's rows that exist.
_K_LEAD, _V_LEAD, _V_ROWS = map(gl.constexpr, (29, 30, 31))


class RowStorage(NamedTuple):
    raw: Value  # the raw stages, and then the lists of addresses
    descriptors: Value
    scales: Value


@constexpr_function
def _raw_bytes(traits) -> int:
    return traits.block_k * sum(stored.pitch for stored in traits.stored)


@constexpr_function
def own_shared_bytes(traits) -> int:
    return traits.raw_stages * _raw_bytes(traits) + (max(traits.raw_stages, 1) + 1) * 16 * traits.block_k


@constexpr_function
def _decoding_layout(keys: int, units: int, warps: int):
    """Of (keys, units, pairs). A warp's lanes hold what one `stmatrix` takes."""
    registers = [[0, 0, 4], *doublings(1, 1, units), *doublings(0, 8 * warps, keys)]
    lanes = doublings(2, 1, 4) + doublings(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, doublings(0, 8, 8 * warps), [], [keys, units, 8])


@constexpr_function
def _copying_layout(columns: int, warps: int):
    lanes = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps, 1], [1, 0])


@jit
def allocate_row_storage(traits: gl.constexpr):
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots: gl.constexpr = max(traits.raw_stages, 1) + 1  # a step's V is listed with the step before
    return RowStorage(
        make_cp_async_pipeline(own_shared_bytes(traits)),
        gl.allocate_shared_memory(gl.int32, [slots, 32], plain),
        gl.allocate_shared_memory(gl.float32, [2 * slots, traits.block_k], plain),
    )


@jit
def _slot(rows, step):
    return (step.to(gl.uint32) % rows.descriptors.shape[0]).to(gl.int32)


@jit
def _list_at(rows, step, of_v: gl.constexpr, traits: gl.constexpr):
    return traits.raw_stages * _raw_bytes(traits) + (2 * _slot(rows, step) + of_v) * (8 * traits.block_k)


@jit
def _barriers_at(rows, traits: gl.constexpr):
    return rows.raw.start + traits.raw_stages * _raw_bytes(traits)


@jit
def _raw_at(step, of_v: gl.constexpr, traits: gl.constexpr):
    stage = (step.to(gl.uint32) % traits.raw_stages).to(gl.int32)
    return stage * _raw_bytes(traits) + of_v * traits.block_k * traits.stored[0].pitch


@jit
def _keys(traits: gl.constexpr):
    return gl.arange(0, traits.block_k, lane_layout(traits.producer_warps))


@jit
def begin_rows(rows, traits: gl.constexpr):
    """The first step has no V. With TMA, it gives where that is found, and the count of its rows."""
    zero = gl.to_tensor(0)
    if traits.raw_run > 0:
        init_barriers(_barriers_at(rows, traits), traits.raw_stages, 2 * traits.block_k // traits.raw_run)
        barrier()
        return no_runs(zero), zero
    else:
        list_rows(rows.raw, _list_at(rows, zero, 1, traits), _keys(traits) * 0, _keys(traits) < 0)
        return ()


@jit
def _look_up(rows, params, seq, kv_head, block, step, traits: gl.constexpr):
    """Lists the block's rows, and gives their scales. A key that either table lacks is zero in K and in V."""
    k, v = params.caches
    origin, key, scales = block * traits.block_k, _keys(traits), ()
    k_rows, stored = key_rows(k, seq, kv_head, origin, key, key < seq.kv_len - origin, False)
    v_rows, stored_v = key_rows(v, seq, kv_head, origin, key, key < seq.kv_len - origin, False)
    list_rows(rows.raw, _list_at(rows, step, 0, traits), k_rows, stored & stored_v)
    list_rows(rows.raw, _list_at(rows, step + 1, 1, traits), v_rows, stored & stored_v)
    for i in gl.static_range(2):
        if params.caches[i].row_scales is None:
            scales += (0,)
        else:
            scales += (row_scales_of(params.caches[i], seq, kv_head, origin, key, stored & stored_v),)
    barrier()
    return scales


@jit
def _copy(rows, listed_at, head: gl.constexpr, buffers, traits: gl.constexpr):
    for i in gl.static_range(len(buffers)):
        layout: gl.constexpr = _copying_layout(buffers[i].shape[1], traits.producer_warps)
        key = gl.arange(0, traits.block_k, gl.SliceLayout(1, layout))
        column = head.edges[i] + gl.arange(0, buffers[i].shape[1], gl.SliceLayout(0, layout))[None, :]
        addresses = listed_rows(rows.raw, listed_at, key)
        starts = gl.multiple_of(addresses.to(gl.pointer_type(buffers[i].dtype)), 16)
        ok = (addresses != 0)[:, None] & (column < head.dim)
        cp_async(buffers[i], starts[:, None] + column, ok, cache_modifier=".cg")


@jit
def _convert_chunk(
    rows, cache, step, descriptor, to,
    first: gl.constexpr, of_v: gl.constexpr, loader: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    stored: gl.constexpr = traits.stored[of_v]
    layout: gl.constexpr = _decoding_layout(traits.block_k, max(to.shape[1] // 32, 1), traits.producer_warps)
    key = gl.arange(0, traits.block_k, layout_of_keys(layout))
    leads, scales = key * 0, None
    if traits.raw_run > 0:
        leads += from_lane(descriptor, _K_LEAD + of_v)
    elif not stored.aligned:
        leads = listed_rows(rows.raw, _list_at(rows, step, of_v, traits), key).to(gl.int32) & 15
    if cache.row_scales is not None:
        scales = rows.scales.index(2 * _slot(rows, step) + of_v).load(key.type.layout)
    start = anchored(rows.raw.start + _raw_at(step, of_v, traits))
    values = decoded(start, leads, scales, first // 32, layout, stored, loader, to.dtype)
    if to.shape[1] == 16:
        values = gl.split(values.reshape(traits.block_k, 2, 16).permute(0, 2, 1))[0]
    else:
        values = values.reshape(traits.block_k, to.shape[1])
    if not of_v and first + to.shape[1] > stored.dim:  # Q is zero there, but 0 times NaN is NaN
        column = first + gl.arange(0, to.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        values = gl.where(column < stored.dim, values, gl.zeros_like(values))
    to.store(values)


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
        await_stage(_barriers_at(rows, traits), raw_stage, turn & 1)
    else:
        await_group(traits.raw_stages - 1)
    descriptor = rows.descriptors.index(_slot(rows, step)).load(lane_layout(traits.producer_warps))
    if traits.raw_run > 0:
        start, kept = rows.raw.start + _raw_at(step, 1, traits), from_lane(descriptor, _V_ROWS)
        clear_stale_rows(start, kept, traits.stored[1].pitch, traits.block_k)
    stage = producer_acquire(smem.pipeline, step)
    k, v = matrices(smem.k, stage), matrices(smem.v, stage)
    for i in gl.static_range(len(k)):
        _convert_chunk(rows, params.caches[0], step, descriptor, k[i], traits.k.edges[i], 0, load_k, traits)
    for i in gl.static_range(len(v)):
        _convert_chunk(rows, params.caches[1], step, descriptor, v[i], traits.v.edges[i], 1, load_v, traits)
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
    found, full = (keys, values[0]), _barriers_at(rows, traits) + 8 * (step % traits.raw_stages)
    lane = lanes(traits.producer_warps)
    for i in gl.static_range(2):
        load_stored_runs(
            rows.raw.start + _raw_at(step, i, traits), full, params.caches[i], found[i], True,
            "fwd_sm90", i, traits.stored[i].pitch, traits.block_k, traits.raw_run,
        )  # fmt: skip
        descriptor = gl.where(
            lane == _K_LEAD + i, head_offset(params.caches[i], found[i].kv_head) & 15, descriptor
        )
    rows.descriptors.index(_slot(rows, step)).store(gl.where(lane == _V_ROWS, values[1], descriptor))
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
        _copy(rows, _list_at(rows, step, 0, traits), gl.constexpr(traits.k), matrices(smem.k, stage), traits)
        _copy(rows, _list_at(rows, step, 1, traits), gl.constexpr(traits.v), matrices(smem.v, stage), traits)
        cp_async_arrive(smem.pipeline.full.index(stage))
        state = _hand_on(state, sources, smem, params, stage, step, descriptor, traits)
    else:
        for i in gl.static_range(2):
            _start_raw(rows, params, step, i, traits)
        producer_commit()
        rows.descriptors.index(_slot(rows, step)).store(descriptor)
        if step >= traits.raw_stages - 1:
            arrived = step - (traits.raw_stages - 1)
            state = _convert(state, sources, smem, rows, params, arrived, load_k, load_v, traits)
        for i in gl.static_range(2):  # so late that the conversion hides their loads
            if params.caches[i].row_scales is not None:
                rows.scales.index(2 * _slot(rows, step + i) + i).store(scales[i])
    return state


@jit
def _start_raw(rows, params, step, of_v: gl.constexpr, traits: gl.constexpr):
    stored: gl.constexpr = traits.stored[of_v]
    last_line = last_line_of(
        params.caches[of_v], params.seqs, params.seqs.q_heads // params.seqs.group, stored
    )
    offset, listed_at = _raw_at(step, of_v, traits), _list_at(rows, step, of_v, traits)
    producer_copy_rows(rows.raw, offset, listed_at, last_line, traits.block_k, stored)


@jit
def end_rows(
    state,
    sources,
    smem,
    rows,
    params,
    steps,
    load_k: gl.constexpr,
    load_v: gl.constexpr,
    traits: gl.constexpr,
):
    """Hands on the steps that are still in the raw stages."""
    if traits.raw_stages > 0:
        for step in range(steps - traits.raw_stages + (traits.raw_run == 0), steps):
            producer_commit()
            if step >= 0:
                state = _convert(state, sources, smem, rows, params, step, load_k, load_v, traits)
    await_own_copies(0)
