"""The two products in scalar fp32, for cards and dtypes without tensor cores.

Their results are laid out as those of `products` are. All the operands lie in shared memory, in fp32 rows. A
thread loads four steps of the sum at a time, for its own rows and columns.
"""

from anyhead._kernels.common.layouts import per_row, range_along
from anyhead._kernels.common.sm80.products import read_shared, zeros
from anyhead._runtime.gluon import gl, jit


@jit
def _four_steps(places):
    load: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(load, "=f,=f,=f,=f,r", [places], (gl.float32,) * 4, False, 1)


@jit
def multiply_scalars(
    left, right, count: gl.constexpr, depth: gl.constexpr, pitch: gl.constexpr, warps: gl.constexpr
):
    """left · rightᵀ, for the rows at these addresses. `right` has `count` of them."""
    product = zeros(count, warps)
    rows, columns = left + range_along(product, 0) * pitch, right + range_along(product, 1) * pitch
    for offset in range(0, 4 * depth, 32):
        for half in gl.static_range(0, 32, 16):
            a, b = _four_steps(rows + (offset + half)), _four_steps(columns + (offset + half))
            for i in gl.static_range(4):
                product = gl.fma(a[i][:, None], b[i][None, :], product)
    return product


@jit
def _pitch_of(keys: gl.constexpr):
    return 4 * keys + 16


@jit
def share_rows(p, start):
    """Leaves P to its warp, whose threads each need whole rows."""
    places = start + range_along(p, 0)[:, None] * _pitch_of(p.shape[1]) + 4 * range_along(p, 1)[None, :]
    gl.inline_asm_elementwise(
        "st.shared.v2.f32 [$2], {$4, $5};", "=r,=r,r,r,f,f", [places, p], gl.int32, False, 2
    )
    gl.inline_asm_elementwise("bar.warp.sync -1;", "=r,~{memory}", [], gl.int32, False, 1)


@jit
def true_columns(column, count: gl.constexpr):
    """Of an accumulator with so many. In each whole 16 a thread has four neighbours, for one load."""
    return gl.where(column < count // 16 * 16, column & ~14 | (column & 6) << 1 | (column & 8) >> 2, column)


@jit
def _row_of(start, chunk):
    column = range_along(chunk, 1)
    if chunk.shape[1] == 8:
        return read_shared(start + 4 * column, 2)
    else:
        return read_shared(start + 8 * (column & 6) + 4 * (column & ~15), 4)


@jit
def accumulate_scalars(acc, left, right, keys: gl.constexpr, pitch: gl.constexpr, two_levels: gl.constexpr):
    """acc + P · rows, for P as `share_rows` left it, and the rows at `right`."""
    rows = left + range_along(acc[0], 0) * _pitch_of(keys)
    sums = [gl.zeros_like(chunk) for chunk in acc] if two_levels else acc
    for first in range(0, keys, 8):
        for half in gl.static_range(0, 8, 4):
            p = _four_steps(rows + (4 * first + 4 * half))
            for step in gl.static_range(4):
                added, start = (), right + first * pitch + (half + step) * pitch
                for i in gl.static_range(len(sums)):
                    added += (gl.fma(per_row(p[step], sums[i]), _row_of(start, sums[i])[None, :], sums[i]),)
                    start += 4 * sums[i].shape[1]
                sums = added
    if two_levels:
        added = ()
        for i in gl.static_range(len(acc)):
            added += (acc[i] + sums[i],)
        sums = added
    return sums
