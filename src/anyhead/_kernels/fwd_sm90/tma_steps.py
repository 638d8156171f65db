"""A step's loads through TMA: always Q and the mask, and K and V unless the producer copies their rows."""

from anyhead._kernels.common.arguments import mask_row_of
from anyhead._kernels.common.pipeline.tma import producer_acquire, producer_await_release, producer_expect
from anyhead._kernels.common.sm90.pages import load_runs, no_origins, origins_of, without_runs_missing_from
from anyhead._kernels.common.sm90.tma_loads import block_origin, clipped_origin, load_chunks, matrices
from anyhead._kernels.fwd_sm90.layout import q_buffer, tokens_of
from anyhead._kernels.fwd_sm90.work_descriptor import FIRST, LACKS_PAGES, MASKED, PAST_END
from anyhead._runtime.gluon import barrier, gl, jit, tma_load


@jit
def no_block(zero, traits: gl.constexpr):
    """Where the first step's V and the last one's K come from."""
    if traits.run > 0:
        return no_origins(), zero, zero != 0
    else:
        return clipped_origin(zero, zero, zero, zero + 1, traits.block_k)


@jit
def find_block(params, seq, kv_head, block, flags, traits: gl.constexpr):
    """Where its K lies, and its V."""
    if traits.run > 0:
        keys = origins_of(params.caches[0].pages, seq, block, traits.block_k, traits.run)
        values, is_whole = keys, flags & (LACKS_PAGES | -PAST_END) == 0
        if len(traits.tables) == 2:
            values = origins_of(params.caches[1].pages, seq, block, traits.block_k, traits.run)
            values = without_runs_missing_from(values, keys)
        return (keys, kv_head, is_whole), (values, kv_head, is_whole)
    else:
        origin = block_origin(seq, kv_head, block, params.segment.first, traits.block_k)
        return origin, origin


@jit
def publish(sources, smem, stage, descriptor, flags, kv_bytes: gl.constexpr, traits: gl.constexpr):
    """The stage's barrier, which also expects Q and the mask where the flags say so."""
    smem.descriptors.index(stage).store(descriptor)
    barrier()  # one thread arrives for them all
    q_rows: gl.constexpr = 64 - 64 % traits.odd_pack if traits.odd_pack > 0 else 64
    q_bytes: gl.constexpr = 2 * q_rows * traits.warpgroups * traits.k.edges[-1]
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
        origins, kv_head, is_whole = found
        load_runs(descriptors, blank[0], origins, is_whole, kv_head, 0, matrices(buffers, stage), full)
    else:
        load_chunks(descriptors, found, head, buffers, stage, full)


@jit
def start_step(sources, smem, step, descriptor, flags, keys, values, traits: gl.constexpr):
    stage = producer_acquire(smem.pipeline, step)
    kv_bytes: gl.constexpr = 2 * traits.block_k * (traits.k.edges[-1] + traits.v.edges[-1])
    full = publish(sources, smem, stage, descriptor, flags, kv_bytes, traits)
    _load_block(sources.k, sources.blank, keys, gl.constexpr(traits.k), smem.k, stage, full)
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
