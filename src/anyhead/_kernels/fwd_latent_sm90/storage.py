"""The kernel's shared memory and named barriers, and the loads of K."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.pipeline.tma import make_tma_pipeline, producer_expect
from anyhead._kernels.common.sm90.pages import load_runs, look_up_runs
from anyhead._kernels.common.sm90.tma_loads import block_origin
from anyhead._runtime.gluon import gl, jit, reinterpret, tma_load

# RESCALE_FULL is two barriers: one for even steps and one for odd.
RESCALE_FULL, P_FULL, P_EMPTY, REST_EMPTY, STATS_FULL = map(gl.constexpr, (8, 10, 11, 12, 13))


class LatentStorage(NamedTuple):
    source: Value  # K's descriptor, for 64 columns of a run of keys
    blank: Value  # one that gives zeros, for a page that is not there
    halves: Value
    rest: Value  # K's columns past V
    q: Value  # the last 64 of V's columns, and the rest
    p: Value
    per_row: Value  # the rescale factor of an even step and of an odd one; the row max; the row sum
    pipeline: Value
    rest_pipeline: Value  # of one stage


@jit
def allocate_storage(source, blank, traits: gl.constexpr):
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return LatentStorage(
        source,
        blank,
        gl.allocate_shared_memory(traits.dtype, [2 * traits.stages, 64, traits.v_dim // 2], swizzled),
        gl.allocate_shared_memory(traits.dtype, [64, 64], swizzled),
        gl.allocate_shared_memory(traits.dtype, [2, 64, 64], swizzled),
        gl.allocate_shared_memory(traits.dtype, [64, 64], swizzled),
        gl.allocate_shared_memory(gl.float32, [4, 64], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_tma_pipeline(traits.stages, 0),
        make_tma_pipeline(1, 0),
    )


@jit
def find_block(work, block, traits: gl.constexpr):
    if traits.paged:
        return look_up_runs(work.pages, work.tile.seq, block, 64, traits.run, traits.page_is_run)
    else:
        return block_origin(work.tile.seq, work.tile.kv_head, block, 0, 64)


@jit
def _load_columns(smem, work, block, found, first, to, full, traits: gl.constexpr):
    """Fills a buffer with the block's columns from `first` on."""
    source = smem.source
    if traits.paged:
        keys = gl.minimum(work.tile.seq.kv_len - block * 64, 64)
        runs = found + (gl.to_tensor(0), work.tile.kv_head, keys, work.lacks_pages)
        load_runs((source,), smem.blank, runs, first, (to,), full)
    else:
        pieces = reinterpret(to, source.dtype, [to.shape[1] // 64] + source.block_type.shape, source.layout)
        for i in gl.static_range(gl.constexpr(pieces.shape[0])):
            tma_load(source, found + (first + 64 * i,), full, pieces.index(i))


@jit
def load_half(smem, stage, half, work, block, found, traits: gl.constexpr):
    """The first half's loader expects the bytes of both."""
    if block < work.blocks.end:
        full = producer_expect(smem.pipeline, stage, 2 * 64 * traits.v_dim, half == 0)
        to = smem.halves.index(2 * stage + half)
        _load_columns(smem, work, block, found, half * to.shape[1], to, full, traits)


@jit
def load_halves(smem, stage, work, block, traits: gl.constexpr):
    found = find_block(work, block, traits)
    for half in range(2):
        load_half(smem, stage, half, work, block, found, traits)


@jit
def load_rest(smem, work, block, found, traits: gl.constexpr):
    if traits.k_dim > traits.v_dim and block < work.blocks.end:
        full = producer_expect(smem.rest_pipeline, 0, 2 * 64 * 64)
        _load_columns(smem, work, block, found, traits.v_dim, smem.rest, full, traits)
