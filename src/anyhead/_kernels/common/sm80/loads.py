"""Brings the operands of `products`: rows that stay with their warp, and blocks of rows that stream past.

A block lies in shared memory in the products' dtype. Its pitch is an odd multiple of 16 bytes, so no read
has a bank conflict, and all addresses are one register plus a constant.
"""

from dataclasses import dataclass

import torch

from anyhead._kernels.common.arguments import DTYPES, columns
from anyhead._kernels.common.arithmetic import paired
from anyhead._kernels.common.lanes import threads
from anyhead._kernels.common.layouts import along_rows, doublings, per_row, range_along
from anyhead._kernels.common.loaders import Units
from anyhead._kernels.common.pipeline.cp_async import await_all_copies, copy_line, make_cp_async_pipeline
from anyhead._kernels.common.sm80.products import fragments_of, put_aside, zeros
from anyhead._runtime.gluon import barrier, constexpr_function, gl, jit
from anyhead._spec.call import Source
from anyhead._spec.chunks import row_pitch

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Stream:
    """Blocks of one tensor's rows. A compile-time constant."""

    count: int  # rows of a block
    dim: int
    pitch: int
    dtype: gl.dtype  # in shared memory
    block: int  # elements and 16-bit words in a block of the format
    words: int
    is_narrow: bool  # a block's rows lie within 32 bits of its first
    is_async: bool  # cp.async copies it
    is_deferred: bool  # it is loaded as it is into registers, and waits there while the warps multiply


def stream_of(source: Source, count: int, dtype: torch.dtype, before_sm80: bool) -> Stream:
    is_plain = source.granule == 16 and source.format.dtype in (dtype, *_HALVES * (dtype == torch.float32))
    return Stream(
        count=count,
        dim=source.dim,
        pitch=row_pitch(source.dim, dtype.itemsize),
        dtype=DTYPES[dtype],
        block=source.format.block,
        words=source.format.block_bytes // 2,
        is_narrow=source.data.stride(1) * count < 2**30,
        is_async=is_plain and not before_sm80,
        is_deferred=is_plain and before_sm80,
    )


@jit
def own_shared_start(own_shared: gl.constexpr):
    """PTX has a name for shared memory only if Triton has used some itself."""
    unused = gl.full([1], 0, gl.int32, threads().type.layout)
    gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])).store(unused)
    return make_cp_async_pipeline(own_shared).start


@jit
def held_rows(
    tensor, rows, ok, first, end, aside,
    depth: gl.constexpr, in_registers: gl.constexpr, warps: gl.constexpr,
):  # fmt: skip
    """The fragments for `depth` columns from `first` on, which are zero from `end` on.

    `rows` points to the rows. Past the units that stay `in_registers`, they are put at the address `aside`.
    """
    like = zeros(16, warps)
    rows, ok = along_rows(rows, like), along_rows(ok, like)
    found, held = (), ()
    for start in gl.static_range(0, depth, 16):
        column = first + start + range_along(like, 1)[None, :]
        found += (gl.load(rows[:, None] + columns(tensor, column), ok[:, None] & (column < end), other=0.0),)
    for unit in gl.static_range(len(found)):
        fragment = fragments_of(paired(found[unit].to(warps.dtype)), warps)[0]
        if unit < in_registers:
            held += (fragment,)
        else:
            held += (put_aside(fragment, aside + (unit - in_registers) * like.shape[0] * 32, warps),)
    return held


@constexpr_function
def warp_rows_of(stream: Stream, warps: int) -> int:
    """A warp loads so many neighbouring rows."""
    return max(stream.count // warps, 1 if stream.is_async else 8)


@constexpr_function
def _load_layout(stream: Stream, warps: int, in_pairs: bool = False):
    """For loads into registers: of (rows, columns), or of the loaders' (rows, units, pairs).

    Four lanes take 32 columns of a row. The two rows of a store are four apart, to lie in different banks.
    """
    rank, own = 3 if in_pairs else 2, warp_rows_of(stream, warps)
    across = warps * own // stream.count
    if in_pairs:
        registers, neighbours, others = doublings(2, 1, 2), doublings(2, 2, 8), doublings(1, 1, across)
    else:
        registers, neighbours, others = (
            doublings(1, *ends, 2) for ends in ((1, 8), (8, 32), (32, 32 * across))
        )
    return gl.DistributedLinearLayout(
        registers + doublings(0, 8, own, rank),
        neighbours + doublings(0, 4, 8, rank) + doublings(0, 1, 4, rank),
        doublings(0, own, stream.count, rank) + others,
        [],
        [stream.count, across, 8] if in_pairs else [stream.count, 32 * across],
    )


@jit
def _copies(stream: gl.constexpr):
    """For each cp.async: the threads' rows, their 16-byte lines there, and their places in the buffer.

    A warp goes through its rows' lines in order, which takes the fewest requests whatever their length.
    """
    own: gl.constexpr = warp_rows_of(stream, gl.num_warps())
    count: gl.constexpr = stream.dim // 8
    lane, first_row, rows, lines, places = threads() % 32, threads() // 32 * own % stream.count, (), (), ()
    for first in gl.static_range(0, own * count, 32):
        index = lane if first + 32 <= own * count else gl.minimum(lane, own * count - first - 1)
        # Written so that what the copies share takes registers only once.
        further, line = (index + first % count) // count, (index + first % count) % count
        rows, lines = rows + (first_row + further + first // count,), lines + (line,)
        place = first_row * stream.pitch + 16 * index + further * (stream.pitch - 16 * count)
        places += (place + (16 * first + first // count * (stream.pitch - 16 * count)),)
    return rows, lines, places


@jit
def row_numbers(stream: gl.constexpr):
    """A block's rows, in the parts and the layout in which its loads need them."""
    if stream.is_async:
        return _copies(stream)[0]
    else:
        return (gl.arange(0, stream.count, gl.SliceLayout(1, _load_layout(stream, gl.num_warps()))),)


@jit
def _decoded_units(rows, ok, first, stream: gl.constexpr, loader: gl.constexpr, dtype: gl.constexpr):
    layout: gl.constexpr = _load_layout(stream, gl.num_warps(), True)
    rows, ok = [
        gl.convert_layout(x, gl.SliceLayout(1, gl.SliceLayout(2, layout)), assert_trivial=True)[:, None, None]
        for x in (rows, ok)
    ]
    unit = (
        first // 32
        + gl.arange(0, layout.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    )
    pair = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    per_block: gl.constexpr = stream.block // 32
    units = Units(
        rows + unit // per_block * stream.words, unit % per_block, pair, ok & (unit < stream.dim // 32)
    )
    return loader(units, dtype).reshape(stream.count, 32 * layout.shape[1])


@constexpr_function
def _storing(words: int) -> tuple[str, str]:
    values = ", ".join(f"${3 * words + i}" for i in range(words))
    store = f"st.shared.v{words}.b32 [${words}], {{{values}}};"
    store = f"{{ .reg .pred p; setp.ne.s32 p, ${2 * words}, 0; @p {store} }}"
    return store, ",".join(["=r"] * words + ["r"] * 3 * words)


@constexpr_function
def _word_layout(stream: Stream, warps: int):
    """Of a group of columns in words of 32 bits, as they are stored."""
    whole, size = _load_layout(stream, warps), 32 // stream.dtype.primitive_bitwidth
    registers, lanes = whole.reg_bases, whole.lane_bases
    if stream.block > 1:  # a thread has four numbers of each half of a unit
        registers, lanes = [*registers[:2], [0, 16], *registers[3:]], [[0, 4], [0, 8], *lanes[2:]]
    bases = (
        [[row, column // size] for row, column in x] for x in (registers[size - 1 :], lanes, whole.warp_bases)
    )
    return gl.DistributedLinearLayout(*bases, [], [stream.count, whole.shape[1] // size])


@jit
def _store(to, values, first: gl.constexpr, stream: gl.constexpr):
    size: gl.constexpr = 32 // stream.dtype.primitive_bitwidth
    values = values if values.dtype == stream.dtype else values.to(gl.float32).to(stream.dtype)
    words = paired(values) if size == 2 else values.to(gl.int32, bitcast=True)
    words = gl.convert_layout(words, _word_layout(stream, gl.num_warps()), assert_trivial=True)
    column = range_along(words, 1)[None, :]
    places = to + range_along(words, 0)[:, None] * stream.pitch + column * 4 + 4 * first // size
    is_kept = (
        True
        if first + values.shape[1] <= stream.dim
        else column < ((stream.dim + 7) // 8 * 8 - first) // size
    )
    count: gl.constexpr = 4 // size if stream.block > 1 else 4
    operands = [places, gl.to_tensor(is_kept).to(gl.int32), words]
    gl.inline_asm_elementwise(_storing(count)[0], _storing(count)[1], operands, gl.int32, False, count)


@jit
def _through_registers(to, tensor, rows, ok, scales, stream: gl.constexpr, loader: gl.constexpr):
    layout: gl.constexpr = _load_layout(stream, gl.num_warps())
    # In fp16 a scale times a code is rounded once, as it would be from fp32. bf16 cannot hold the scale.
    decoded_dtype: gl.constexpr = gl.float16 if stream.dtype == gl.float16 else gl.float32
    deferred = ()
    for first in gl.static_range(0, gl.constexpr(stream.dim), gl.constexpr(layout.shape[1])):
        if stream.block > 1:
            values = _decoded_units(rows, ok, first, stream, loader, decoded_dtype)
        else:
            column = first + gl.arange(0, layout.shape[1], gl.SliceLayout(0, layout))[None, :]
            values = loader(
                rows[:, None] + columns(tensor, column), ok[:, None] & (column < stream.dim), decoded_dtype
            )
        if scales is not None:
            values = values.to(gl.float32) * per_row(scales, values)
        if stream.is_deferred:
            deferred += (values,)
        else:
            _store(to, values, first, stream)
    return deferred


@jit
def begin_load(to, tensor, found, scales, stream: gl.constexpr, loader: gl.constexpr):
    """Of a block to a free buffer. The result is for `end_load`.

    For each part of its `row_numbers`, `found` has (start, step, end). A row lies `step` tokens past the
    pointer `start`, and is zero unless `step` is below `end`.
    """
    stride = tensor.token_stride.to(gl.int32) if stream.is_narrow else tensor.token_stride
    if stream.is_async:
        _, lines, places = _copies(stream)
        for i in gl.static_range(len(found)):
            start, step, end = found[i]
            if stream.is_narrow:
                copy_line(to + places[i], start, step * stride + 8 * lines[i], step, end)
            else:
                copy_line(to + places[i], start + step * stride, 8 * lines[i], step, end)
        return ()
    else:
        start, step, end = found[0]
        return _through_registers(to, tensor, start + step * stride, step < end, scales, stream, loader)


@jit
def end_load(to, deferred, stream: gl.constexpr):
    for i in gl.static_range(len(deferred)):
        _store(to, deferred[i], i * deferred[i].shape[1], stream)


@jit
def await_blocks(warps: gl.constexpr):
    """All the loads that have ended can then be read, and all that was read before is free."""
    if not warps.before_sm80:
        await_all_copies()
    barrier()
