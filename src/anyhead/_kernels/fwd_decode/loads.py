"""K and V reach shared memory as they are stored, in wide asynchronous copies, some blocks ahead.

A row is copied with the whole 16-byte lines that it touches, since narrower copies must fit the L1 cache.
Rows of any length are beyond Gluon's buffers, so the ring lies past them and is addressed in bytes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.kv_cache import key_rows, listed_keys
from anyhead._kernels.common.sequences import clamp, visible_keys
from anyhead._runtime.gluon import barrier, constexpr_function, gl, jit


@dataclass(frozen=True)
class Stored:
    """The rows of K or V. A compile-time constant."""

    dim: int
    block: int  # elements and bytes in a block of the format
    block_bytes: int
    row_bytes: int
    aligned: bool
    edges: tuple[int, ...]  # of chunks of 16-byte lines, each copied by neighbouring threads
    pitch: int  # bytes from row to row in the ring
    ragged: bool  # the tensor ends within a line


class DecodeStorage(NamedTuple):
    start: Value
    rows: Value  # K's and V's addresses for one block; 0 for a key that is not seen
    keys: Value  # of each block in the ring; -1 likewise
    last_lines: Value  # of K's and V's tensors


# A copy reads its whole line, however few bytes it keeps. So a tensor's last line is read in pairs of bytes.
_COPY = gl.constexpr("cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;")
_COPY_UNLESS_LAST = gl.constexpr(f"""{{
    .reg .pred p; .reg .b16 pair; .reg .b32 left, to; .reg .b64 from;
    setp.ne.u64 p, $2, $4; @p {_COPY.value} @p bra DONE;
    mov.b32 left, 0; st.shared.v4.b32 [$1], {{left, left, left, left}};
    mov.b32 left, $3; mov.b32 to, $1; mov.b64 from, $2;
    NEXT: setp.eq.s32 p, left, 0; @p bra DONE;
    ld.global.b16 pair, [from]; st.shared.b16 [to], pair;
    sub.s32 left, left, 2; add.s32 to, to, 2; add.s64 from, from, 2; bra NEXT;
    DONE:
}}""")


@jit
def _last_line(cache, seqs, kv_heads, stored: gl.constexpr):
    if cache.pages is None:
        entries, tokens = seqs.count, seqs.kv_len
    else:
        entries, tokens = cache.pages.count, cache.pages.size
    rows = cache.rows
    last = (entries - 1) * rows.batch_stride + (tokens - 1) * rows.token_stride
    last_row = rows.data + last + (kv_heads - 1) * rows.head_stride
    return last_row.to(gl.int64) + stored.row_bytes - 1 & -16


@jit
def allocate_storage(k, v, seqs, kv_heads, traits: gl.constexpr):
    locate: gl.constexpr = (
        "{ .reg .b32 at; mov.u32 at, global_smem; mov.u32 $0, %dynamic_smem_size; add.u32 $0, $0, at; }"
    )
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return DecodeStorage(
        gl.inline_asm_elementwise(locate, "=r", [], gl.int32, True, 1) - traits.pipeline_bytes,
        gl.allocate_shared_memory(gl.int64, [2, traits.block_k], plain),
        gl.allocate_shared_memory(gl.int32, [traits.stages, traits.block_k], plain),
        (
            _last_line(k, seqs, kv_heads, gl.constexpr(traits.k)),
            _last_line(v, seqs, kv_heads, gl.constexpr(traits.v)),
        ),
    )


@constexpr_function
def _awaiting(pending: int) -> str:
    return f"cp.async.wait_group {pending};"


@constexpr_function
def _copy_layout(lines: int, warps: int):
    lanes = min(lines, 32)
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [warps, 1], [1, 0])


@jit
def _copy(addresses, to, last_line, stored: gl.constexpr, traits: gl.constexpr):
    """A row that is not seen becomes zeros."""
    for i in gl.static_range(len(stored.edges) - 1):
        _copy_chunk(addresses, to, last_line, stored.edges[i], stored.edges[i + 1], stored, traits)


@jit
def _copy_chunk(
    addresses,
    to,
    last_line,
    first: gl.constexpr,
    end: gl.constexpr,
    stored: gl.constexpr,
    traits: gl.constexpr,
):
    layout: gl.constexpr = _copy_layout(end - first, traits.warps)
    row = addresses.load(gl.SliceLayout(1, layout))[:, None]
    offset = (first + gl.arange(0, end - first, gl.SliceLayout(0, layout))[None, :]) * 16
    place = to + gl.arange(0, traits.block_k, gl.SliceLayout(1, layout))[:, None] * stored.pitch + offset
    lead = 0 if stored.aligned else row.to(gl.int32) & 15
    size = gl.where(row == 0, 0, clamp(lead + stored.row_bytes - offset, 0, 16))
    line = row - lead + offset
    if stored.ragged:
        operands = (place, line, size, last_line)
        gl.inline_asm_elementwise(_COPY_UNLESS_LAST, "=r,r,l,r,l", operands, gl.int32, False, 1)
    else:
        gl.inline_asm_elementwise(_COPY, "=r,r,l,r", [place, line, size], gl.int32, False, 1)


@jit
def leads_of(cache, tile):
    """The bytes that come before key 0's row in its first line, and what each further key adds, modulo 16."""
    rows, size = cache.rows, cache.rows.data.dtype.element_ty.primitive_bitwidth // 8
    first = rows.data + tile.kv_head * rows.head_stride
    if cache.pages is None:
        first += tile.seq.index * rows.batch_stride + tile.seq.kv_start * rows.token_stride
    return first.to(gl.int64).to(gl.int32), rows.token_stride.to(gl.int32) * size


@jit
def await_copies(pending: gl.constexpr):
    gl.inline_asm_elementwise(_awaiting(pending), "=r,~{memory}", [], gl.int32, False, 1)


@jit
def look_up(smem, stage, inputs, tile, block, end, traits: gl.constexpr):
    """One thread finds each key's rows, for those that copy them."""
    window_start, _ = visible_keys(tile.seq, tile.first_token, inputs.scoring)
    _, window_end = visible_keys(tile.seq, tile.last_token, inputs.scoring)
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
def start_copies(smem, stage, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """Of K or V, in the block last looked up. Each is a group of its own, so one is always under way."""
    if is_needed:
        start = smem.start + stage * traits.stage_bytes + of_v * traits.v_start
        stored: gl.constexpr = traits.v if of_v else traits.k
        _copy(smem.rows.index(of_v), start, smem.last_lines[of_v], stored, traits)
    gl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], gl.int32, False, 1)


@jit
def advance(smem, stage, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """The address of the slot's K or V, once it is there. No warp then reads the last, so it is refilled."""
    await_copies(traits.stages - 2 if traits.v_in_k else 2 * traits.stages - 3)
    barrier()
    start_copies(smem, stage_before(stage, traits), is_needed, of_v, traits)
    return anchored(smem.start + stage * traits.stage_bytes + of_v * traits.v_start)


@jit
def stage_before(stage, traits: gl.constexpr):
    return gl.where(stage == 0, traits.stages, stage) - 1


@jit
def fill(smem, inputs, tile, first, end, traits: gl.constexpr):
    """All the slots but the last."""
    for stage in range(traits.stages - 1):
        look_up(smem, stage, inputs, tile, first + stage, end, traits)
        barrier()
        for of_v in gl.static_range(gl.constexpr(1 if traits.v_in_k else 2)):
            start_copies(smem, stage, first + stage < end, of_v, traits)
