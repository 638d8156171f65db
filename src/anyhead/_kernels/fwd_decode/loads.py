"""Finds each key's rows, and brings K and V into the pipeline, some blocks ahead of their use."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.kv_cache import key_rows, listed_keys, row_scales_of
from anyhead._kernels.common.pack_gqa import tile_window
from anyhead._kernels.common.pipeline.cp_async import (
    await_group,
    list_rows,
    make_cp_async_pipeline,
    producer_commit,
    producer_copy_rows,
    stage_before,
)
from anyhead._kernels.common.staged_rows import last_line_of
from anyhead._runtime.gluon import barrier, gl, jit


class DecodeStorage(NamedTuple):
    pipeline: Value
    keys: Value  # of the block in each stage; -1 for one that is not seen
    scales: Value  # of K's and V's rows in each stage, if they have any
    last_lines: Value  # of K's and V's tensors


class Staged(NamedTuple):
    """A block of K or V in the pipeline."""

    start: Value
    first_lead: Value  # the bytes that come before key 0's row in its first line
    lead_step: Value  # what each further key adds to those, modulo 16
    scales: Value  # a buffer with each key's, in a tuple; or ()


@jit
def staged_at(start, smem, stage, cache, tile, of_v: gl.constexpr):
    rows, size = cache.rows, cache.rows.data.dtype.element_ty.primitive_bitwidth // 8
    first, scales = rows.data + tile.kv_head * rows.head_stride, ()
    if cache.pages is None:
        first += tile.seq.index * rows.batch_stride + tile.seq.kv_start * rows.token_stride
    if cache.row_scales is not None:
        scales = (smem.scales.index(2 * stage + of_v),)
    return Staged(start, first.to(gl.int64).to(gl.int32), rows.token_stride.to(gl.int32) * size, scales)


@jit
def allocate_storage(k, v, seqs, kv_heads, traits: gl.constexpr):
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return DecodeStorage(
        make_cp_async_pipeline(traits.pipeline_bytes),
        gl.allocate_shared_memory(gl.int32, [traits.stages, traits.block_k], plain),
        gl.allocate_shared_memory(gl.float32, [2 * traits.stages, traits.block_k], plain),
        (
            last_line_of(k, seqs, kv_heads, gl.constexpr(traits.k)),
            last_line_of(v, seqs, kv_heads, gl.constexpr(traits.v)),
        ),
    )


@jit
def _list_at(stage, of_v: gl.constexpr, traits: gl.constexpr):
    return traits.stages * traits.stage_bytes + (2 * stage + of_v) * (8 * traits.block_k)


@jit
def look_up(smem, stage, inputs, tile, block, end, traits: gl.constexpr):
    """One thread finds each key's rows, and leaves them for the threads that copy them."""
    window_start, window_end = tile_window(tile, inputs.scoring)
    origin = block * traits.block_k
    step = gl.arange(0, traits.block_k, gl.BlockedLayout([1], [32], [traits.warps], [0]))
    if traits.gathered:
        step, ok = listed_keys(inputs.key_list, origin + step, window_start, window_end)
        origin = 0
    else:
        ok = step < window_end - origin
    ok &= block < end
    k_rows, stored = key_rows(inputs.k, tile.seq, tile.kv_head, origin, step, ok, False)
    if not traits.v_in_k:
        v_rows, v_stored = key_rows(inputs.v, tile.seq, tile.kv_head, origin, step, ok, False)
        stored &= v_stored
        list_rows(smem.pipeline, _list_at(stage, 1, traits), v_rows, stored)
    list_rows(smem.pipeline, _list_at(stage, 0, traits), k_rows, stored)
    caches = (inputs.k, inputs.v)
    for i in gl.static_range(2):
        if caches[i].row_scales is not None:
            scales = row_scales_of(caches[i], tile.seq, tile.kv_head, origin, step, stored)
            smem.scales.index(2 * stage + i).store(scales)
    if traits.scattered:
        smem.keys.index(stage).store(gl.where(stored, origin + step, -1))


@jit
def _start_copies(smem, stage, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """Of K or V, in the block last looked up. Each is a group of its own, so one is always in flight."""
    if is_needed:
        offset = stage * traits.stage_bytes + of_v * traits.v_start
        layout: gl.constexpr = traits.v if of_v else traits.k
        listed_at = _list_at(stage, of_v, traits)
        producer_copy_rows(smem.pipeline, offset, listed_at, smem.last_lines[of_v], traits.block_k, layout)
    producer_commit()


@jit
def advance(smem, stage, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """The address of the stage's K or V, once it has arrived. It refills the previous stage's."""
    await_group(traits.stages - 2 if traits.v_in_k else 2 * traits.stages - 3)
    _start_copies(smem, stage_before(stage, traits.stages), is_needed, of_v, traits)
    return anchored(smem.pipeline.start + stage * traits.stage_bytes + of_v * traits.v_start)


@jit
def fill(smem, inputs, tile, first, end, traits: gl.constexpr):
    """Starts to fill all the stages but the last."""
    for stage in range(traits.stages - 1):
        look_up(smem, stage, inputs, tile, first + stage, end, traits)
        barrier()
        for of_v in gl.static_range(gl.constexpr(1 if traits.v_in_k else 2)):
            _start_copies(smem, stage, first + stage < end, of_v, traits)
