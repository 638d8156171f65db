"""Fills the stages of `cp_async` through TMA, where the strides allow it. That costs the threads far less.

Gluon's own TMA loads go only to its buffers, whose rows are powers of two. So these are written in PTX, and
find their descriptors by name: K's and V's, from `tma.for_stored_rows`, must be a kernel's first arguments.

The stages' barriers take the place of the lists of addresses.
A run is as many keys as lie together, up to a block. One thread of each warp brings a run, and then the next.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.lanes import threads
from anyhead._kernels.common.page_tables import is_missing, table_entries
from anyhead._kernels.common.pipeline.cp_async import RowLayout
from anyhead._runtime import tma
from anyhead._runtime.gluon import TensorDescriptor, barrier, constexpr_function, gl, jit
from anyhead._spec.call import Call

_V_PARAMETER = 9  # a descriptor of four axes is followed by its sizes and strides
_INIT = gl.constexpr("""{
    .reg .pred p; setp.ne.s32 p, $3, 0;
    @p mbarrier.init.shared::cta.b64 [$1], $2; @p fence.proxy.async.shared::cta;
}""")
_WAIT = gl.constexpr("""{
    .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; @!done bra.uni AGAIN;
}""")


class Runs(NamedTuple):
    """Where the threads find a block of K or V."""

    page: Value  # TMA gives zeros for one that is out of range
    row: Value
    kv_head: Value


def stored_descriptors(call: Call, layouts: tuple[RowLayout, ...], run: int) -> list[TensorDescriptor | None]:
    """For K, and for V if it has a layout too. Without a `run` there are none."""
    made: list[TensorDescriptor | None] = [None, None]
    for i, (source, layout) in enumerate(zip((call.k, call.v), layouts if run else (), strict=False)):
        batch = call.batch if source.table is None else len(source.data)
        made[i] = tma.for_stored_rows(source.data, batch, run, layout.pitch)
    return made


@constexpr_function
def _loading(kernel: str, of_v: int, size: int) -> str:
    return f"""{{
        .reg .pred p; .reg .b64 map; setp.eq.s32 p, $1, 0; @p bra DONE;
        mov.b64 map, {kernel}_param_{of_v * _V_PARAMETER}; cvta.param.u64 map, map;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], {size};
        cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes
            [$3], [map, {{$4, $5, $6, $7}}], [$2];
        DONE: bar.warp.sync -1; // or the lanes may reach a barrier apart
    }}"""


@jit
def _own_run():
    return (threads() >> 5) + gl.num_warps() * (threads() & 31)


@jit
def init_barriers(at, stages: gl.constexpr, loads: gl.constexpr):
    """One for each stage, which completes when so many loads have arrived. The threads must then meet."""
    operands = [at + 8 * threads(), loads, (threads() < stages).to(gl.int32)]
    gl.inline_asm_elementwise(_INIT, "=r,r,r,r,~{memory}", operands, gl.int32, False, 1)


@jit
def await_stage(at, stage, phase):
    gl.inline_asm_elementwise(_WAIT, "=r,r,r,~{memory}", [at + 8 * stage, phase], gl.int32, False, 1)


@jit
def no_runs(zero):
    return Runs(threads() * 0 - 1, threads() * 0, zero)


@jit
def find_runs(cache, seq, kv_head, block, block_k: gl.constexpr, run: gl.constexpr):
    """Nothing waits for the table's entries until they are used."""
    key = block * block_k + _own_run() * run
    ok = (_own_run() < block_k // run) & (key < seq.kv_len)
    if cache.pages is None:
        return Runs(gl.where(ok, seq.index, -1), seq.kv_start + key, kv_head)
    else:
        entry, row = divided(key, cache.pages.size)
        return Runs(table_entries(cache.pages, seq, entry, ok), row, kv_head)


@jit
def find_both(k, v, seq, kv_head, block, tables: gl.constexpr, block_k: gl.constexpr, run: gl.constexpr):
    """V is zero wherever K has no page, since 0 times NaN is NaN."""
    keys = find_runs(k, seq, kv_head, block, block_k, run)
    if len(tables) < 2:
        return keys, keys
    else:
        values = find_runs(v, seq, kv_head, block, block_k, run)
        return keys, Runs(gl.where(is_missing(k.pages, keys.page), -1, values.page), values.row, kv_head)


@jit
def head_offset(cache, kv_head):
    """In bytes. Its last four bits are those that come before each row in its first line."""
    rows = cache.rows
    return kv_head * rows.head_stride.to(gl.int32) * (rows.data.dtype.element_ty.primitive_bitwidth // 8)


@jit
def load_stored_runs(
    to, full, cache, runs, is_needed,
    kernel: gl.constexpr, of_v: gl.constexpr, pitch: gl.constexpr, block_k: gl.constexpr, run: gl.constexpr,
):  # fmt: skip
    page, row, kv_head = runs
    has_head_axis = head_offset(cache, 1) & 15 == 0
    head = gl.where(has_head_axis, kv_head, 0)
    column = gl.where(has_head_axis, 0, head_offset(cache, kv_head) >> 4 << 2)
    loads = ((_own_run() < block_k // run) & is_needed).to(gl.int32)
    operands = [loads, full, to + _own_run() * (run * pitch), column, row, head, page]
    asm: gl.constexpr = _loading(kernel, of_v, run * pitch)
    gl.inline_asm_elementwise(asm, "=r,r,r,r,r,r,r,r,~{memory}", operands, gl.int32, False, 1)


@jit
def clear_stale_rows(start, kept, pitch: gl.constexpr, block_k: gl.constexpr):
    """TMA brings a whole run, and a row past the sequence's end may hold NaN."""
    if kept < block_k:
        for first in range(kept * pitch, block_k * pitch, 16 * 32 * gl.num_warps()):
            place = start + gl.minimum(first + 16 * threads(), block_k * pitch - 16)
            clear: gl.constexpr = "{ .reg .b32 z; mov.b32 z, 0; st.shared.v4.b32 [$1], {z, z, z, z}; }"
            gl.inline_asm_elementwise(clear, "=r,r,~{memory}", [place], gl.int32, False, 1)
        barrier()
