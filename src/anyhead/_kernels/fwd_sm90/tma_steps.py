"""A step's loads through TMA: always Q and the mask, and K and V unless the producer copies their rows."""

from anyhead._kernels.common.arguments import mask_row_of
from anyhead._kernels.common.lanes import lanes
from anyhead._kernels.common.pipeline.tma import producer_acquire, producer_await_release, producer_expect
from anyhead._kernels.common.sm90.pages import load_runs, look_up_runs
from anyhead._kernels.common.sm90.tma_loads import block_origin, clipped_origin, load_chunks, matrices
from anyhead._kernels.fwd_sm90.layout import q_buffer, tokens_of
from anyhead._kernels.fwd_sm90.work_descriptor import FIRST, MASKED, PAST_END
from anyhead._runtime.gluon import barrier, gl, jit, tma_load


@jit
def no_window(zero, traits: gl.constexpr):
    """A window is the runs that were looked up at once.

    It has its first block, K's pages and V's, the runs' starts, and whether a page is missing.
    """
    nothing = gl.full_like(lanes(1), -1)
    return zero - 32, nothing, nothing, zero if traits.page_is_run else nothing, zero != 0


@jit
def window_over(window, params, seq, block, traits: gl.constexpr):
    """The same window if it holds this block, and else the one that begins with it."""
    if block - window[0] >= 32 * traits.run // traits.block_k:
        k, v = params.caches
        keys, within = look_up_runs(k.pages, seq, block, traits.block_k, traits.run, traits.page_is_run)
        values = keys
        if len(traits.tables) == 2:  # V is zero wherever K has no page, since 0 times NaN is NaN
            values = look_up_runs(v.pages, seq, block, traits.block_k, traits.run, traits.page_is_run)[0]
            values = gl.where(keys < 0, -1, values)
        exists = block * traits.block_k + lanes(1) * traits.run < seq.kv_len
        window = (block + 0, keys, values, gl.to_tensor(within), gl.min(gl.where(exists, values, 0), 0) < 0)
    return window


@jit
def no_block(zero, traits: gl.constexpr):
    """Where the first step's V and the last one's K come from."""
    if traits.run > 0:
        _, nothing, _, within, is_lacking = no_window(zero, traits)
        return nothing, within, zero, zero, zero, is_lacking
    else:
        return clipped_origin(zero, zero, zero, zero + 1, traits.block_k)


@jit
def find_block(window, params, seq, kv_head, block, flags, traits: gl.constexpr):
    """Where its K lies, and its V."""
    if traits.run > 0:
        first, keys, values, within, is_lacking = window
        lane = (block - first) * (traits.block_k // traits.run)
        both = (within, lane, kv_head, traits.block_k - flags // PAST_END, is_lacking)
        return (keys,) + both, (values,) + both
    else:
        origin = block_origin(seq, kv_head, block, params.segment.first, traits.block_k)
        return origin, origin


@jit
def publish(sources, smem, stage, descriptor, flags, kv_bytes: gl.constexpr, traits: gl.constexpr):
    """The stage's barrier, which also expects Q and the mask where the flags say so."""
    smem.descriptors.index(stage).store(descriptor)
    barrier()  # one thread arrives for them all
    q_rows: gl.constexpr = 64 - 64 % traits.odd_pack if traits.odd_pack > 0 else 64
    q_bytes: gl.constexpr = traits.itemsize * q_rows * traits.warpgroups * traits.k.edges[-1]
    for masked in gl.static_range(1 + len(sources.mask)):
        for first in gl.static_range(2):
            full = producer_expect(
                smem.pipeline,
                stage,
                kv_bytes
                + first * q_bytes
                + (traits.warpgroups * sources.mask[0].block_type.nbytes if masked else 0),
                flags & (FIRST + MASKED * len(sources.mask)) == first * FIRST + masked * MASKED,
            )
    return full


@jit
def _load_block(descriptors, blank, found, head: gl.constexpr, buffers, stage, full):
    if len(blank) > 0:
        load_runs(descriptors, blank[0], found, 0, matrices(buffers, stage), full)
    else:
        load_chunks(descriptors, found, head, buffers, stage, full)


@jit
def start_step(sources, smem, step, descriptor, flags, keys, values, traits: gl.constexpr):
    stage = producer_acquire(smem.pipeline, step)
    kv_bytes: gl.constexpr = traits.itemsize * traits.block_k * (traits.k.edges[-1] + traits.v.edges[-1])
    full = publish(sources, smem, stage, descriptor, flags, kv_bytes, traits)
    _load_block(sources.k, sources.blank, keys, gl.constexpr(traits.k), smem.k, stage, full)
    if traits.eight_bits:
        for i in gl.static_range(len(sources.v)):
            tma_load(sources.v[i], (values[0], traits.v.edges[i], 0), full, smem.v[i].index(stage))
    else:
        _load_block(sources.v, sources.blank, values, gl.constexpr(traits.v), smem.v, stage, full)
    return stage, full


@jit
def load_mask(sources, smem, stage, full, mask, tile, block, traits: gl.constexpr):
    batch_head = (tile.seq.index % mask.batches, tile.head % mask.heads)
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = batch_head + (mask_row_of(mask, tile.seq, tile.first_token) + 64 * i, block * traits.block_k)
        tma_load(sources.mask[0], origin, full, smem.mask[0].index(stage * traits.warpgroups + i))


@jit
def load_queries(sources, smem, full, params, tile, step, visits, q_read, traits: gl.constexpr):
    """`q_read` has the last step of each of the two tiles before."""
    producer_await_release(smem.pipeline, q_read[-traits.q_stages], step)
    for i in gl.static_range(gl.constexpr(traits.warpgroups)):
        origin = (tile.batch, tile.seq.q_start + tile.first_token + tokens_of(i, params, traits), tile.head)
        load_chunks(sources.q, origin, gl.constexpr(traits.k), smem.q, q_buffer(visits, i, traits), full)
