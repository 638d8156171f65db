"""dQ in the single pass. Each step gives a part of it, from one tile of keys for one block of queries.

The consumers that hold the keys leave their dS in shared memory. They take turns to multiply it by K, unless
there are registers for a warpgroup that does only that. The products go to the writers in turn.

The parts of a block are added in the order of their keys, so the sum has the same bits in every run: a writer
waits until the block's counter names the last earlier tile that has a part.
"""

from anyhead._kernels.bwd_sm90.consumer import await_step, awaited, begin_tile, in_step
from anyhead._kernels.bwd_sm90.layout import DONE, LAST, DqStorage, flags_of, step_of, tile_of
from anyhead._kernels.bwd_sm90.scores import block_kinds
from anyhead._kernels.common.arithmetic import uniform, unpaired
from anyhead._kernels.common.backward.single_pass import place_in_part, sum_index
from anyhead._kernels.common.block_range import key_blocks
from anyhead._kernels.common.block_summary import EMPTY
from anyhead._kernels.common.lanes import lane_layout, lanes
from anyhead._kernels.common.layouts import column_pieces, range_along
from anyhead._kernels.common.pipeline.cp_async import make_cp_async_pipeline
from anyhead._kernels.common.pipeline.tma import (
    await_release,
    consumer_release,
    consumer_wait,
    make_tma_pipeline,
    producer_acquire,
    producer_pass_on,
)
from anyhead._kernels.common.sm90.counters import await_count
from anyhead._kernels.common.sm90.tma_loads import matrices, swizzled_buffers
from anyhead._kernels.common.sm90.wgmma import zeros
from anyhead._runtime.gluon import fence_async_shared, gl, jit, warpgroup_mma

# The first part is copied, so the sums need not be cleared.
_ADD = gl.constexpr("""{
    .reg .pred leads, copies, adds; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 leads, lane, 0;
    setp.eq.and.s32 copies, $4, 0, leads; setp.ne.and.s32 adds, $4, 0, leads; fence.proxy.async.global;
    @copies cp.async.bulk.global.shared::cta.bulk_group [$1], [$2], $3;
    @adds cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$2], $3;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
}""")
_COUNT = gl.constexpr("""{
    .reg .pred leads; .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 leads, lane, 0;
    cp.async.bulk.wait_group 0; fence.proxy.async.global; @leads st.release.gpu.global.b32 [$1], $2;
}""")


@jit
def allocate_dq_storage(dtype: gl.constexpr, traits: gl.constexpr):
    return DqStorage(
        swizzled_buffers(dtype, traits.ds_stages * traits.warpgroups, 64, 64),
        gl.allocate_shared_memory(gl.int32, [traits.consumers, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_tma_pipeline(traits.ds_stages, 1, traits.warpgroups),
        make_tma_pipeline(traits.consumers, 1),
    )


@jit
def store_ds(pairs, dq, turn, warpgroup, traits: gl.constexpr):
    stage = producer_acquire(dq.ds_pipeline, turn)
    dq.ds.index(stage * traits.warpgroups + warpgroup).store(unpaired(pairs, dq.ds.dtype))
    return stage


@jit
def share_ds(dq, stage):
    fence_async_shared()
    producer_pass_on(dq.ds_pipeline, stage)


@jit
def _buffer_at(turn, traits: gl.constexpr):
    return make_cp_async_pipeline(traits.own_shared).start + turn % traits.dq_stages * (256 * traits.k.dim)


@jit
def _store_part(chunks, start, traits: gl.constexpr):
    store: gl.constexpr = "st.shared.v2.f32 [$2], {$4, $5};"
    pieces = ()
    for i in gl.static_range(len(chunks)):
        pieces += column_pieces(chunks[i], 8)
    for i in gl.static_range(traits.k.dim // 8):
        own = place_in_part(range_along(pieces[i], 0)[:, None], range_along(pieces[i], 1)[None, :])
        operands = [start + 4 * own + 4 * place_in_part(0, 8 * i), pieces[i]]
        gl.inline_asm_elementwise(store, "=r,=r,r,r,f,f", operands, gl.int32, False, 2)


@jit
def multiply_dq(held_k, held, dq, descriptor, turn, traits: gl.constexpr):
    stage, pending = consumer_wait(dq.ds_pipeline, turn), ()
    for i in gl.static_range(len(held_k)):
        product = zeros(held_k[i].shape[-1])
        for other in gl.static_range(gl.constexpr(traits.warpgroups)):
            ds = dq.ds.index(stage * traits.warpgroups + other).permute([1, 0])
            k = matrices(held_k, held * traits.warpgroups + other)[i]
            product = warpgroup_mma(ds, k, product, use_acc=other > 0, is_async=True)
        pending += (product,)
    await_release(dq.dq_pipeline, turn - traits.dq_stages)
    writer = turn % traits.consumers
    dq.descriptors.index(writer).store(descriptor)
    chunks = awaited(pending)
    consumer_release(dq.ds_pipeline, stage)
    _store_part(chunks, _buffer_at(turn, traits), traits)
    fence_async_shared()
    producer_pass_on(dq.dq_pipeline, writer)


@jit
def end_writer(dq, descriptor, turn, writer, traits: gl.constexpr):
    """`descriptor` says DONE."""
    next_own = turn + (writer + traits.consumers - turn % traits.consumers) % traits.consumers
    await_release(dq.dq_pipeline, next_own - traits.consumers)
    dq.descriptors.index(writer).store(descriptor)
    producer_pass_on(dq.dq_pipeline, writer)


@jit
def consume_ds(smem, dq, traits: gl.constexpr):
    """The warpgroup that takes every turn. Of a stage it reads only the descriptor."""
    count, visits, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    descriptor = await_step(smem, count)[1]
    while flags_of(descriptor) != DONE:
        has_steps, held, count = begin_tile(smem, descriptor, count, visits, traits)
        goes_on = has_steps
        while goes_on:
            stage, descriptor = await_step(smem, count)
            consumer_release(smem.pipeline, stage)
            turn = uniform(turn)
            multiply_dq(smem.held.k, in_step(held, turn), dq, descriptor, turn, traits)
            count, turn, goes_on = count + 1, turn + 1, flags_of(descriptor) & LAST == 0
        if has_steps:
            consumer_release(smem.held_pipeline, held)
        visits += has_steps
        descriptor = await_step(smem, count)[1]
    for writer in range(traits.consumers):
        end_writer(dq, descriptor, turn, writer, traits)


@jit
def _tiles_before(params, tile, step, traits: gl.constexpr):
    """Up to the last one that has a part of this block; 0 if none has."""
    keys: gl.constexpr = 64 * traits.warpgroups
    token, end = 64 * step.block, tile.first_row // keys
    first = key_blocks(
        tile.seq, token, gl.minimum(token + 64, tile.seq.q_len) - 1, params.scoring, keys
    ).first
    if traits.masked:
        found = end * 0
        while (found == 0) & (end > first):
            earlier = gl.maximum(end - 1 - lanes(1), first)
            kinds = block_kinds(params.mask, tile.seq, step.head, token, earlier * keys, traits)
            found, end = gl.max(gl.where(kinds != EMPTY, earlier + 1, 0), 0), end - 32
        return found
    else:
        return gl.where(end > first, end, 0)


@jit
def write(dq, params, turn, traits: gl.constexpr):
    """`turn` is its first."""
    if traits.ds_stages > 0:
        own = consumer_wait(dq.dq_pipeline, turn)
        descriptor = dq.descriptors.index(own).load(lane_layout(1))
        while flags_of(descriptor) != DONE:
            tile, step = tile_of(descriptor), step_of(descriptor)
            index = sum_index(params.single, params.seqs, tile.seq, step.head, step.block)
            before, counter = _tiles_before(params, tile, step, traits), params.single.counters + index
            await_count(counter, before)
            to = params.single.dq_sums + index.to(gl.int64) * (64 * traits.k.dim)
            operands = [to.to(gl.int64), _buffer_at(turn, traits), 256 * traits.k.dim, before]
            gl.inline_asm_elementwise(_ADD, "=r,l,r,r,r,~{memory}", operands, gl.int32, False, 1)
            consumer_release(dq.dq_pipeline, own)
            operands = [counter.to(gl.int64), tile.first_row // (64 * traits.warpgroups) + 1]
            gl.inline_asm_elementwise(_COUNT, "=r,l,r,~{memory}", operands, gl.int32, False, 1)
            turn += traits.consumers
            consumer_wait(dq.dq_pipeline, turn)
            descriptor = dq.descriptors.index(own).load(lane_layout(1))
