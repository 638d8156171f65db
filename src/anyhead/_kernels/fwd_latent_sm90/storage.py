"""The kernel's shared memory and named barriers, and the loads of K."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored, divided
from anyhead._kernels.common.pipeline.tma import make_tma_pipeline, producer_expect
from anyhead._kernels.common.sm90.lanes import from_lane, lanes
from anyhead._kernels.common.sm90.tma_loads import block_origin, clipped_origin
from anyhead._runtime.gluon import gl, jit, reinterpret, tma_load

# RESCALE_FULL is two barriers: one for even steps and one for odd.
RESCALE_FULL, P_FULL, P_EMPTY, PV_DONE, STATS_FULL = map(gl.constexpr, (8, 10, 11, 12, 13))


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
def pages_of(pages, seq, block, traits: gl.constexpr):
    """A lane for each run of the block: its page, or -1 if there is none, and its place in that page."""
    key = block * 64 + lanes(4) * traits.run % 64
    entry, within = divided(key, pages.size)
    page = gl.load(pages.table + seq.index * pages.batch_stride + entry, key < seq.kv_len, other=-1)
    return gl.where(page < pages.count, page, -1), within


@jit
def _load_run(source, origin, run, first: gl.constexpr, to, full):
    runs: gl.constexpr = 64 // source.block_type.shape[3]
    squares: gl.constexpr = to[0].shape[1] // 64
    for i in gl.static_range(len(to)):
        pieces = reinterpret(to[i], source.dtype, [runs * squares] + source.block_type.shape, source.layout)
        for j in gl.static_range(squares):
            tma_load(source, origin + (first + 64 * (i * squares + j),), full, pieces.index(j * runs + run))


@jit
def _load_columns(smem, work, block, first: gl.constexpr, to, pipeline, stage, traits: gl.constexpr):
    """Fills some buffers with the block's columns from `first` on."""
    seq, kv_head = work.tile.seq, work.tile.kv_head
    full = producer_expect(pipeline, stage, 2 * 64 * len(to) * to[0].shape[1])
    if traits.paged:
        pages, places = pages_of(work.pages, seq, block, traits)
        run = anchored(0)
        while run < 64 // traits.run:
            page, within = from_lane(pages, run), from_lane(places, run)
            keys = gl.minimum(seq.kv_len - block * 64 - run * traits.run, traits.run)
            if page >= 0:
                _load_run(
                    smem.source, clipped_origin(page, kv_head, within, keys, traits.run), run, first, to, full
                )
            else:
                _load_run(smem.blank, (run * 0 + 1,) * 4, run, first, to, full)
            run += 1
    else:
        _load_run(smem.source, block_origin(seq, kv_head, block, 0, 64), 0, first, to, full)


@jit
def load_halves(smem, stage, work, block, traits: gl.constexpr):
    if block < work.blocks.end:
        halves = (smem.halves.index(2 * stage), smem.halves.index(2 * stage + 1))
        _load_columns(smem, work, block, 0, halves, smem.pipeline, stage, traits)


@jit
def load_rest(smem, work, block, traits: gl.constexpr):
    if traits.k_dim > traits.v_dim and block < work.blocks.end:
        _load_columns(smem, work, block, traits.v_dim, (smem.rest,), smem.rest_pipeline, 0, traits)
