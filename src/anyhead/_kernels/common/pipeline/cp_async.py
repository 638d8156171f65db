"""A pipeline that all of a CTA's threads fill with cp.async, and then all read.

Rows are copied as they are stored, with the whole 16-byte lines that they touch, since narrower copies must
fit the L1 cache. Gluon's buffers cannot have rows of any length. So the stages lie past those buffers, in the
launch's "own_shared" bytes, and are addressed in bytes. So are the lists of the rows' addresses.

The lists follow the stages, so that a stage's last row can be read in whole units.

Every thread commits the same groups of copies, empty ones too, so that a fixed count of them is in flight.
"""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import clamp
from anyhead._runtime.gluon import barrier, constexpr_function, gl, jit
from anyhead._spec.call import Source, span
from anyhead._spec.chunks import binary_edges, lines_of, smem_pitch


class CpAsyncPipeline(NamedTuple):
    start: Value  # the first stage's address in shared memory


@dataclass(frozen=True)
class RowLayout:
    """The rows of K or V. A compile-time constant."""

    dim: int
    block: int  # elements and bytes in a block of the format; 32 elements, if the format has no blocks
    block_bytes: int
    row_bytes: int
    aligned: bool
    edges: tuple[int, ...]  # of chunks of 16-byte lines, each copied by neighbouring threads
    pitch: int  # bytes from row to row in a stage
    least_lines: int  # that any row touches
    ragged: bool  # the tensor ends within a line


def row_layout(source: Source, within: Source) -> RowLayout:
    """`within` has the rows that are copied: its own, or K's if it is a V that lies in those."""
    stored, lines, data = source.format, lines_of(within.row_bytes, within.granule), within.data
    units = max(32 // stored.block, 1)
    return RowLayout(
        dim=source.dim,
        block=stored.block * units,
        block_bytes=stored.block_bytes * units,
        row_bytes=within.row_bytes,
        aligned=within.granule == 16,
        edges=binary_edges(lines),
        pitch=smem_pitch(lines),
        least_lines=lines_of(within.row_bytes, 16),
        ragged=(data.data_ptr() + span(data)) % 16 != 0,
    )


# A copy reads its whole line, however few bytes it keeps. So a tensor's last line is read in pairs of bytes.
_COPY = gl.constexpr("""{
    .reg .pred skips; setp.le.s32 skips, $3, 0; cp.async.cg.shared.global.L2::128B [$1], [$2], 16, skips;
}""")
_COPY_PAIRS = " ".join(
    f"setp.gt.and.s32 reads, $3, {at}, last; @reads ld.global.b16 pair, [$2 + {at}]; "
    f"@reads st.shared.b16 [$1 + {at}], pair;"
    for at in range(0, 16, 2)
)
# A warp branches only as a whole. Lanes that part need not join again before a barrier, which then hangs.
_COPY_UNLESS_LAST = gl.constexpr(f"""{{
    .reg .pred last, reads; .reg .b16 pair; .reg .b32 zero;
    setp.eq.u64 last, $2, $4; @!last cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;
    vote.sync.any.pred reads, last, -1; @!reads bra.uni DONE;
    mov.b32 zero, 0; @last st.shared.v4.b32 [$1], {{zero, zero, zero, zero}}; {_COPY_PAIRS}
    DONE:
}}""")


@constexpr_function
def _awaiting(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@jit
def own_shared_start(own_shared: gl.constexpr):
    locate: gl.constexpr = (
        "{ .reg .b32 at; mov.u32 at, global_smem; mov.u32 $0, %dynamic_smem_size; add.u32 $0, $0, at; }"
    )
    return gl.inline_asm_elementwise(locate, "=r", [], gl.int32, True, 1) - own_shared


@jit
def make_cp_async_pipeline(own_shared: gl.constexpr):
    return CpAsyncPipeline(own_shared_start(own_shared))


@jit
def stage_before(stage, stages: gl.constexpr):
    return gl.where(stage == 0, stages, stage) - 1


@jit
def stage_after(stage, stages: gl.constexpr):
    return gl.where(stage == stages - 1, 0, stage + 1)


@jit
def list_rows(pipeline, listed_at, rows, stored):
    """Leaves each row's address at this offset, for all to read after a barrier. 0 stands for zeros."""
    places = pipeline.start + listed_at + 8 * gl.arange(0, rows.shape[0], rows.type.layout)
    operands = [places, gl.where(stored, rows.to(gl.int64), 0)]
    gl.inline_asm_elementwise("st.shared.b64 [$1], $2;", "=r,r,l", operands, gl.int32, False, 1)


@jit
def listed_rows(pipeline, listed_at, row):
    return gl.inline_asm_elementwise(
        "ld.shared.b64 $0, [$1];", "=l,r", [pipeline.start + listed_at + 8 * row], gl.int64, False, 1
    )


@constexpr_function
def _copy_layout(lines: int, warps: int):
    lanes = min(lines, 32)
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [warps, 1], [1, 0])


@jit
def producer_copy_rows(pipeline, offset, listed_at, last_line, count: gl.constexpr, rows: gl.constexpr):
    """Starts to copy the rows whose addresses are listed."""
    to = pipeline.start + offset
    for i in gl.static_range(len(rows.edges) - 1):
        _copy_lines(pipeline, to, listed_at, last_line, rows.edges[i], rows.edges[i + 1], count, rows)


@jit
def _copy_lines(
    pipeline, to, listed_at, last_line,
    first: gl.constexpr, end: gl.constexpr, count: gl.constexpr, rows: gl.constexpr,
):  # fmt: skip
    layout: gl.constexpr = _copy_layout(end - first, gl.num_warps())
    number = gl.arange(0, count, gl.SliceLayout(1, layout))
    row = listed_rows(pipeline, listed_at, number)[:, None]
    offset = (first + gl.arange(0, end - first, gl.SliceLayout(0, layout))[None, :]) * 16
    lead = 0 if rows.aligned else row.to(gl.int32) & 15
    is_touched: gl.constexpr = end <= rows.least_lines and not rows.ragged
    size = gl.where(row == 0, 0, 16 if is_touched else clamp(lead + rows.row_bytes - offset, 0, 16))
    operands = (to + number[:, None] * rows.pitch + offset, row - lead + offset, size)
    if rows.ragged:
        gl.inline_asm_elementwise(
            _COPY_UNLESS_LAST, "=r,r,l,r,l", operands + (last_line,), gl.int32, False, 1
        )
    else:
        gl.inline_asm_elementwise(_COPY, "=r,r,l,r", operands, gl.int32, False, 1)


@jit
def copy_line(to, start, offset, number, end):
    """Starts to copy the 16 bytes that lie `offset` 16-bit elements past `start`; or zeros, from `end` on."""
    copy: gl.constexpr = """{ .reg .pred skips; .reg .b64 at;
        mad.wide.s32 at, $3, 2, $2; setp.ge.s32 skips, $4, $5;
        cp.async.cg.shared.global.L2::128B [$1], [at], 16, skips; }"""
    gl.inline_asm_elementwise(
        copy, "=r,r,l,r,r,r", [to, start.to(gl.int64), offset, number, end], gl.int32, False, 1
    )


@jit
def await_all_copies():
    """This thread's, which need no commit."""
    gl.inline_asm_elementwise("cp.async.wait_all;", "=r,~{memory}", [], gl.int32, False, 1)


@jit
def producer_commit():
    gl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], gl.int32, False, 1)


@jit
def await_own_copies(pending: gl.constexpr):
    """Waits for all of this thread's groups but the last `pending`."""
    gl.inline_asm_elementwise(_awaiting(pending), "=r,~{memory}", [], gl.int32, False, 1)


@jit
def await_group(pending: gl.constexpr):
    """The consumers' wait. It also releases what they read before it, since all the threads meet here."""
    await_own_copies(pending)
    barrier()
