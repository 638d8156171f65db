"""Brings K and V into the pipeline through TMA, a block at a time, when its stage's last reader is done."""

from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.pack_gqa import tile_window
from anyhead._kernels.common.page_tables import lacks_pages, tables_of
from anyhead._kernels.common.pipeline.tma_rows import (
    await_stage,
    clear_stale_rows,
    find_both,
    init_barriers,
    load_stored_runs,
)
from anyhead._runtime.gluon import barrier, gl, jit


@jit
def _barriers_at(pipeline, traits: gl.constexpr):
    return pipeline.start + traits.stages * traits.stage_bytes


@jit
def prepare_stages(pipeline, traits: gl.constexpr):
    loads: gl.constexpr = traits.block_k // traits.run * (1 if traits.v_in_k else 2)
    init_barriers(_barriers_at(pipeline, traits), traits.stages, loads)
    barrier()


@jit
def find_block(inputs, tile, block, traits: gl.constexpr):
    tables: gl.constexpr = traits.tables
    return find_both(inputs.k, inputs.v, tile.seq, tile.kv_head, block, tables, traits.block_k, traits.run)


@jit
def load_block(pipeline, stage, inputs, found, is_needed, traits: gl.constexpr):
    start, full = pipeline.start + stage * traits.stage_bytes, _barriers_at(pipeline, traits) + 8 * stage
    load_stored_runs(
        start,
        full,
        inputs.k,
        found[0],
        is_needed,
        "fwd_decode",
        0,
        traits.k.pitch,
        traits.block_k,
        traits.run,
    )
    if not traits.v_in_k:
        load_stored_runs(
            start + traits.v_start, full, inputs.v, found[1], is_needed,
            "fwd_decode", 1, traits.v.pitch, traits.block_k, traits.run,
        )  # fmt: skip


@jit
def fill_stages(pipeline, inputs, tile, blocks, traits: gl.constexpr):
    """Starts to fill all the stages but the last, and says whether a page is missing."""
    found = ()
    for stage in gl.static_range(traits.stages - 1):
        found += (find_block(inputs, tile, blocks.first + stage, traits),)
    for stage in gl.static_range(traits.stages - 1):
        load_block(pipeline, stage, inputs, found[stage], blocks.first + stage < blocks.end, traits)
    return lacks_pages(tables_of((inputs.k, inputs.v), traits), tile.seq, blocks, traits.block_k)


@jit
def await_block(pipeline, stage, inputs, tile, block, blocks, traits: gl.constexpr):
    """The address of the stage, once it has arrived."""
    await_stage(
        _barriers_at(pipeline, traits), stage, (block - blocks.first).to(gl.uint32) // traits.stages & 1
    )
    start = pipeline.start + stage * traits.stage_bytes
    kept = tile_window(tile, inputs.scoring)[1] - block * traits.block_k
    clear_stale_rows(start + traits.v_start, kept, traits.v.pitch, traits.block_k)
    return anchored(start)
