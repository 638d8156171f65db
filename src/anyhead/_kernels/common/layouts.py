"""Gluon's tensors as the threads hold them. Nothing here moves any data."""

from anyhead._runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def doublings(axis: int, first: int, end: int, rank: int = 3):
    """The bases of a linear layout that count from `first` to `end` along an axis."""
    return [
        [2**bit * (axis == i) for i in range(rank)]
        for bit in range(first.bit_length() - 1, end.bit_length() - 1)
    ]


@constexpr_function
def _halvings(count: int) -> int:
    return count.bit_length() - 1


@jit
def range_along(matrix, axis: gl.constexpr):
    return gl.arange(0, matrix.shape[axis], gl.SliceLayout(1 - axis, matrix.type.layout))


@jit
def own_and_constant(column):
    """A product's columns as the sum of the thread's own bits, and constants that take no registers."""
    return column & 6, column & ~6


@jit
def along_rows(vector, matrix):
    return gl.convert_layout(vector, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@jit
def per_row(vector, matrix):
    return along_rows(vector, matrix)[:, None]


@jit
def column_pieces(matrix, width: gl.constexpr):
    """Its columns, so many at a time. Each thread must hold its places in all the pieces."""
    pieces = (matrix,)
    for _ in gl.static_range(_halvings(matrix.shape[1] // width)):
        halves = ()
        for i in gl.static_range(len(pieces)):
            halves += gl.split(
                pieces[i].reshape(matrix.shape[0], 2, pieces[i].shape[1] // 2).permute(0, 2, 1)
            )
        pieces = halves
    return pieces
