"""Finds each key's rows, and brings K and V into the pipeline, some blocks ahead of their use."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.kv_cache import key_rows, listed_keys
from anyhead._kernels.common.pack_gqa import tile_window
from anyhead._kernels.common.pipeline.cp_async import (
    await_group,
    make_cp_async_pipeline,
    producer_commit,
    producer_copy_rows,
    stage_before,
)
from anyhead._runtime.gluon import barrier, gl, jit


class DecodeStorage(NamedTuple):
    pipeline: Value
    rows: Value  # K's and V's addresses for one block; 0 for a key that is not seen
    keys: Value  # of the block in each stage; -1 likewise
    last_lines: Value  # of K's and V's tensors


@jit
def _last_line(cache, seqs, kv_heads, layout: gl.constexpr):
    if cache.pages is None:
        entries, tokens = seqs.count, seqs.kv_len
    else:
        entries, tokens = cache.pages.count, cache.pages.size
    rows = cache.rows
    last = (entries - 1) * rows.batch_stride + (tokens - 1) * rows.token_stride
    last_row = rows.data + last + (kv_heads - 1) * rows.head_stride
    return last_row.to(gl.int64) + layout.row_bytes - 1 & -16


@jit
def leads_of(cache, tile):
    """The bytes that come before key 0's row in its first line, and what each further key adds, modulo 16."""
    rows, size = cache.rows, cache.rows.data.dtype.element_ty.primitive_bitwidth // 8
    first = rows.data + tile.kv_head * rows.head_stride
    if cache.pages is None:
        first += tile.seq.index * rows.batch_stride + tile.seq.kv_start * rows.token_stride
    return first.to(gl.int64).to(gl.int32), rows.token_stride.to(gl.int32) * size


@jit
def allocate_storage(k, v, seqs, kv_heads, traits: gl.constexpr):
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return DecodeStorage(
        make_cp_async_pipeline(traits.pipeline_bytes),
        gl.allocate_shared_memory(gl.int64, [2, traits.block_k], plain),
        gl.allocate_shared_memory(gl.int32, [traits.stages, traits.block_k], plain),
        (
            _last_line(k, seqs, kv_heads, gl.constexpr(traits.k)),
            _last_line(v, seqs, kv_heads, gl.constexpr(traits.v)),
        ),
    )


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
        smem.rows.index(1).store(gl.where(stored, v_rows.to(gl.int64), 0))
    smem.rows.index(0).store(gl.where(stored, k_rows.to(gl.int64), 0))
    if traits.scattered:
        smem.keys.index(stage).store(gl.where(stored, origin + step, -1))


@jit
def _start_copies(smem, stage, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """Of K or V, in the block last looked up. Each is a group of its own, so one is always in flight."""
    if is_needed:
        offset = stage * traits.stage_bytes + of_v * traits.v_start
        layout: gl.constexpr = traits.v if of_v else traits.k
        producer_copy_rows(
            smem.pipeline, offset, smem.rows.index(of_v), smem.last_lines[of_v], layout, traits.warps
        )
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
