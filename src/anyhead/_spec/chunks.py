"""How a head is cut into power-of-two chunks: 72 is computed as 64 + 16."""

from functools import cache
from itertools import pairwise

TENSOR_CORE_STEP = 16
MAX_TMA_CHUNKS = 3
_WIDEST_CHUNK = 128  # a wider one gives each thread more rows, and a pointer to keep for each


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(dim: int, step: int = TENSOR_CORE_STEP) -> int:
    return cdiv(dim, step) * step


def power_of_two_above(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


@cache
def tma_edges(dim: int) -> tuple[int, ...]:
    """Chunk i covers columns edges[i] to edges[i + 1]. Each chunk needs a descriptor, so they are few."""
    width = padded(dim)
    while width.bit_count() > MAX_TMA_CHUNKS:
        width += TENSOR_CORE_STEP
    return binary_edges(width)


@cache
def tma_value_edges(dim: int) -> tuple[int, ...]:
    """Likewise for V, whose last chunk is multiplied only as far as it is filled. Fewer are faster."""
    if 128 < dim <= 192:
        return 0, 128, 128 + power_of_two_above(padded(dim - 128))
    return 0, power_of_two_above(padded(dim))


@cache
def chunk_edges(dim: int, prefix: int = 0, step: int = TENSOR_CORE_STEP) -> tuple[int, ...]:
    """Likewise for loads by pointer. The chunks of a head of size `prefix` come first, for V to reuse."""
    first = binary_edges(padded(prefix, step))
    edges = first + tuple(first[-1] + edge for edge in binary_edges(padded(dim, step) - first[-1])[1:])
    return (*(edge for start, end in pairwise(edges) for edge in range(start, end, _WIDEST_CHUNK)), edges[-1])


def lines_of(row_bytes: int, granule: int) -> int:
    """The 16-byte lines that a row may touch, if it starts on a multiple of `granule` bytes."""
    return cdiv(row_bytes + 16 - granule, 16)


def smem_pitch(lines: int) -> int:
    """An odd multiple of 16 bytes puts eight rows in different banks of shared memory."""
    return (lines | 1) * 16


def row_pitch(dim: int, itemsize: int) -> int:
    """Of rows that are padded to a multiple of 8 numbers."""
    return smem_pitch(padded(dim, 8) * itemsize // 16)


def binary_edges(width: int) -> tuple[int, ...]:
    return tuple(sorted({width >> bit << bit for bit in range(width.bit_length() + 1)}))


def even_part(total: int, most: int) -> int:
    """A size for the parts of `total` that is near `most`, and leaves the last part nearly full."""
    size = cdiv(total, cdiv(total, most))
    return max(size, max(size - 1, 1), key=lambda part: (total - 1) % part)
