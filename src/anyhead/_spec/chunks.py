"""How a head is cut into power-of-two chunks: 72 is computed as 64 + 16."""

from functools import cache

TENSOR_CORE_STEP = 16


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(dim: int, step: int = TENSOR_CORE_STEP) -> int:
    return cdiv(dim, step) * step


def power_of_two_above(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


@cache
def chunk_edges(dim: int, max_chunks: int = 16, after: int = 0) -> tuple[int, ...]:
    """Chunk i covers columns edges[i] to edges[i + 1].

    With `after`, the chunks of a head of that size come first, so V can reuse them from K.
    """
    if after:
        first = chunk_edges(after, max_chunks)
        rest = chunk_edges(max(dim - first[-1], 0), max_chunks)
        return first + tuple(first[-1] + edge for edge in rest[1:])
    width = padded(dim)
    while width.bit_count() > max_chunks:
        width += TENSOR_CORE_STEP
    return tuple(sorted({width >> bit << bit for bit in range(width.bit_length() + 1)}))
