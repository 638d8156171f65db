"""Whether a kernel that takes no segments can dequantise a whole cache to scratch space."""

from anyhead._spec.chunks import padded
from anyhead._spec.problem import Problem

_MOST_BYTES = 64 * 2**20


def holds_whole_cache(problem: Problem) -> bool:
    width = padded(problem.head_dim, 32) + (0 if problem.v_in_k else padded(problem.v_dim, 32))
    return (
        problem.suits_scratch
        and 2 * problem.batch * problem.capacity * problem.kv_heads * width <= _MOST_BYTES
    )
