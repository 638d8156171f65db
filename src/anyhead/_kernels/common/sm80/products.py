"""Products in which each warp has 16 or 32 rows of its own, and all read one operand from shared memory.

They are written in PTX, since Triton has no instruction of depth 8. Turing has only that one, and with it
a head of 40 or 72 is not padded at all.

An operand is a fragment: an int32 tensor of (squares of 8 rows, 64). Each lane has two places in a square,
for its pair of numbers in either half of a unit, which is 16 steps of the sum.
"""

from dataclasses import dataclass

from anyhead._kernels.common.arithmetic import rounded_pairs
from anyhead._kernels.common.layouts import column_pieces, doublings, range_along
from anyhead._runtime.gluon import constexpr_function, gl, jit

_CHUNK = 32  # columns of an accumulator; narrow, since sums in two levels need a spare one


@dataclass(frozen=True)
class Warps:
    """How a CTA multiplies. A compile-time constant."""

    count: int
    rows: int  # of each
    dtype: gl.dtype  # fp32 stands for `scalar_products`
    before_sm80: bool


@constexpr_function
def product_layout(columns: int, warps: Warps):
    rows = warps.count * warps.rows
    registers = [[0, 1], [8, 0], *doublings(0, 16, warps.rows, 2), *doublings(1, 8, columns, 2)]
    lanes = doublings(1, 2, 8, 2) + doublings(0, 1, 8, 2)
    if warps.dtype == gl.float32:  # a wide load takes half the time if lanes 1 or 2 apart share its addresses
        lanes = [lanes[2], *lanes[:2], *lanes[3:]]
    return gl.DistributedLinearLayout(
        registers, lanes, doublings(0, warps.rows, rows, 2), [], [rows, columns]
    )


@constexpr_function
def _square_layout(columns: int, warps: Warps):
    """The same product as (squares down, squares across, 64). An instruction takes four registers."""
    own, squares = warps.rows // 8, warps.count * warps.rows // 8
    registers = [[0, 0, 1], *doublings(0, 1, own), *doublings(1, 1, columns // 8)]
    return gl.DistributedLinearLayout(
        registers, doublings(2, 2, 64), doublings(0, own, squares), [], [squares, columns // 8, 64]
    )


@constexpr_function
def fragment_layout(warps: Warps):
    return gl.SliceLayout(1, _square_layout(8, warps))


@constexpr_function
def _chunk_widths(columns: int) -> tuple[int, ...]:
    return (_CHUNK,) * (columns // _CHUNK) + tuple(width for width in (16, 8) if columns & width)


@jit
def zeros(columns: gl.constexpr, warps: gl.constexpr):
    return gl.zeros([warps.count * warps.rows, columns], gl.float32, product_layout(columns, warps))


@jit
def zero_chunks(columns: gl.constexpr, warps: gl.constexpr):
    """An accumulator, whose columns are a multiple of 8."""
    chunks = ()
    for i in gl.static_range(len(_chunk_widths(columns))):
        chunks += (zeros(_chunk_widths(columns)[i], warps),)
    return chunks


@jit
def in_one_layout(acc, first, warps: gl.constexpr):
    """The accumulator in pieces that are all laid out alike, and their columns, counted from `first`."""
    pieces, columns = (), ()
    for i in gl.static_range(len(acc)):
        pieces += column_pieces(acc[i], 8)
    pieces = [gl.convert_layout(piece, product_layout(8, warps), assert_trivial=True) for piece in pieces]
    for i in gl.static_range(len(pieces)):
        columns += (first + range_along(pieces[i], 1) + 8 * i,)
    return pieces, columns


@jit
def fragments_of(pairs, warps: gl.constexpr):
    """One for each unit of a matrix that is laid out like a product, and packed in pairs."""
    units, fragments = column_pieces(pairs, 8), ()
    for i in gl.static_range(len(units)):
        squares = units[i].reshape(pairs.shape[0], 2, 4).permute(0, 2, 1).reshape(pairs.shape[0] // 8, 64)
        fragments += (gl.convert_layout(squares, fragment_layout(warps), assert_trivial=True),)
    return fragments


@jit
def rounded_fragments(product, warps: gl.constexpr):
    return fragments_of(rounded_pairs(product, warps.dtype, not warps.before_sm80), warps)


@constexpr_function
def _reading(count: int) -> tuple[str, str]:
    registers = ", ".join(f"${i}" for i in range(count))
    return f"ld.shared.v{count}.f32 {{{registers}}}, [${count}];", ",".join(["=f"] * count + ["r"] * count)


@jit
def read_shared(places, count: gl.constexpr):
    """fp32 numbers. Each `count` of a thread's lie side by side, from the place of the first."""
    return gl.inline_asm_elementwise(
        _reading(count)[0], _reading(count)[1], [places], gl.float32, False, count
    )


@constexpr_function
def _loading(squares: int, halves: int, transposed: bool) -> tuple[str, str]:
    """The instruction for one or two squares, and its constraints."""
    registers = ", ".join(f"${2 * square + half}" for square in range(squares) for half in range(halves))
    shape = f"m8n8.x{squares * halves}{'.trans' * transposed}"
    load = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{{registers}}}, [${2 * squares}];"
    return load, ",".join(["=r"] * 2 * squares + ["r"] * 2 * squares)


@jit
def _right_operand(
    start, columns: gl.constexpr, halves: gl.constexpr, pitch: gl.constexpr, transposed: gl.constexpr,
    warps: gl.constexpr,
):  # fmt: skip
    """A unit's fragment. In shared memory each of its columns is a row, unless it is `transposed`."""
    layout: gl.constexpr = gl.SliceLayout(0, _square_layout(columns, warps))
    squares: gl.constexpr = min(columns // 8, 2)
    lane = gl.arange(0, 64, gl.SliceLayout(0, layout)) >> 1
    half, square = lane >> 3 & halves - 1, lane >> 2 + halves & squares - 1
    across: gl.constexpr = 16 if transposed else 8 * pitch
    own = (lane & 7) * pitch + half * (8 * pitch if transposed else 16) + square * across
    places = (start + own)[None, :] + (gl.arange(0, columns // 8, gl.SliceLayout(1, layout)) * across)[
        :, None
    ]
    load: gl.constexpr = _loading(squares, halves, transposed)
    return gl.inline_asm_elementwise(load[0], load[1], [places], gl.int32, False, 2 * squares)


@constexpr_function
def _multiplying(halves: int, warps: Warps, is_int8: bool) -> str:
    kind = "f16" if warps.dtype == gl.float16 else "bf16"
    result, acc = "{$0, $1, $2, $3}", "{$4, $5, $6, $7}"

    def product(depth: int, left: str, right: str, added: str) -> str:
        shape = f"m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
        if is_int8:  # two codes lie where one number would
            shape = f"m16n8k{2 * depth}.row.col.s32.s8.s8.s32"
        return f"mma.sync.aligned.{shape} {result}, {{{left}}}, {{{right}}}, {added};"

    if halves == 2 and not warps.before_sm80:
        return product(16, "$8, $10, $9, $11", "$12, $13", acc)
    return product(8, "$8, $10", "$12", acc) + (halves - 1) * product(8, "$9, $11", "$13", result)


@jit
def _add_unit(acc, left, right, halves: gl.constexpr, warps: gl.constexpr):
    rows: gl.constexpr = acc.shape[0]
    columns: gl.constexpr = acc.shape[1]
    layout: gl.constexpr = _square_layout(columns, warps)
    squares = (
        acc.reshape(rows // 8, 8, columns // 8, 8).permute(0, 2, 1, 3).reshape(rows // 8, columns // 8, 64)
    )
    operands = [
        gl.convert_layout(squares, layout, assert_trivial=True),
        gl.convert_layout(left, gl.SliceLayout(1, layout), assert_trivial=True)[:, None, :],
        right[None, :, :],
    ]
    is_int8: gl.constexpr = acc.dtype == gl.int32
    registers: gl.constexpr = ("=r,=r,=r,=r,r,r,r,r" if is_int8 else "=f,=f,=f,=f,f,f,f,f") + ",r" * 8
    squares = gl.inline_asm_elementwise(
        _multiplying(halves, warps, is_int8), registers, operands, acc.dtype, False, 4
    )
    added = squares.reshape(rows // 8, columns // 8, 8, 8).permute(0, 2, 1, 3).reshape(rows, columns)
    return gl.convert_layout(added, acc.type.layout, assert_trivial=True)


@jit
def multiply_rows(
    left, start, count: gl.constexpr, depth: gl.constexpr, pitch: gl.constexpr, warps: gl.constexpr,
    is_int8: gl.constexpr = False,
):  # fmt: skip
    """left · rowsᵀ, for the `count` rows at this address. `left` is from `held_rows`."""
    product = zeros(count, warps).to(gl.int32 if is_int8 else gl.float32)
    for unit in gl.static_range(len(left)):
        right = _right_operand(start + 32 * unit, count, min(depth // 8 - 2 * unit, 2), pitch, False, warps)
        product = _add_unit(product, _fetched(left[unit], warps), right, min(depth // 8 - 2 * unit, 2), warps)
    return product.to(gl.float32)


@jit
def accumulate(acc, left, start, pitch: gl.constexpr, warps: gl.constexpr, two_levels: gl.constexpr):
    """acc + left · rows, for the rows at this address. In two levels the product is added with rounding."""
    added = ()
    for i in gl.static_range(len(acc)):
        chunk = gl.zeros_like(acc[i]) if two_levels else acc[i]
        for unit in gl.static_range(len(left)):
            right = _right_operand(start + 16 * unit * pitch, chunk.shape[1], 2, pitch, True, warps)
            chunk = _add_unit(chunk, left[unit], right, 2, warps)
        added += (acc[i] + chunk if two_levels else chunk,)
        start += 2 * chunk.shape[1]
    return added


@jit
def _own_places(start, warps: gl.constexpr):
    """Where a fragment lies in shared memory. Each thread has 16 bytes for each 16 of its warp's rows."""
    layout: gl.constexpr = fragment_layout(warps)
    square = gl.arange(0, warps.count * warps.rows // 8, gl.SliceLayout(1, layout))[:, None]
    lane = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :] >> 1
    own: gl.constexpr = warps.rows // 8 - 1
    return start + (lane * 16 + (square & ~own) * 256) + (square & own) * 256


@jit
def put_aside(fragment, start, warps: gl.constexpr):
    """Leaves it in shared memory, where it takes 32 bytes a row. Only its own threads read it again."""
    store: gl.constexpr = "st.shared.v4.b32 [$4], {$8, $10, $9, $11};"
    operands = [_own_places(start, warps), fragment]
    gl.inline_asm_elementwise(store, "=r,=r,=r,=r,r,r,r,r,r,r,r,r", operands, gl.int32, False, 4)
    return start


@jit
def _fetched(fragment, warps: gl.constexpr):
    """Itself, unless it is the address of one that was put aside."""
    if len(fragment.shape) == 0:
        load: gl.constexpr = "ld.shared.v4.b32 {$0, $2, $1, $3}, [$4];"
        places = _own_places(fragment, warps)
        return gl.inline_asm_elementwise(load, "=r,=r,=r,=r,r,r,r,r", [places], gl.int32, False, 4)
    else:
        return fragment
