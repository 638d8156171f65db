"""How K and V reach `fwd_sm90`."""

from anyhead._planning import sm90
from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import LEAST_PAGE, Loads
from anyhead._spec.problem import Problem

_SCRATCH_BYTES = 32 * 2**20
_FEWEST_ROWS_FOR_SCRATCH = 1024  # of an average sequence
_MOST_UNKNOWN_SEGMENTS = 2  # each costs a pass over the results, even if the true lengths leave it empty


def loads_for(problem: Problem) -> Loads:
    """Under `batch_invariant` all of these give the same bits, but for segments in scratch space."""
    if not problem.is_converted and problem.run >= LEAST_PAGE:
        if problem.paged:
            return Loads.PAGES
        return Loads.SCRATCH if problem.straddles_sectors and _may_use_scratch(problem) else Loads.TMA
    if _may_use_scratch(problem) and (_pays_for_scratch(problem) or _conversion_refusal(problem)):
        return Loads.SCRATCH
    return Loads.CONVERTED if problem.is_converted else Loads.COPIED


def refusal(problem: Problem) -> str | None:
    """Under `batch_invariant` a layout must not choose the kernel, so an awkward one is copied first."""
    loads = loads_for(problem)
    if loads is Loads.CONVERTED and (objection := _conversion_refusal(problem)):
        return objection
    is_read = (problem.aligned or loads in (Loads.SCRATCH, Loads.CONVERTED)) and problem.aligned_queries
    return None if is_read or problem.batch_invariant else sm90.UNALIGNED


def _conversion_refusal(problem: Problem) -> str | None:
    k, v = problem.k_format.name, problem.v_format.name
    is_awkward = problem.is_converted and not (problem.is_decodable or problem.batch_invariant)
    if "f32" in (k, v) or is_awkward:
        return f"hopper cannot convert this {k} K and {v} V as it loads them"
    return None


def _may_use_scratch(problem: Problem) -> bool:
    return problem.suits_scratch and not problem.batch_invariant


def _pays_for_scratch(problem: Problem) -> bool:
    has_many_rows = problem.tokens * problem.group >= _FEWEST_ROWS_FOR_SCRATCH * problem.batch
    segments = cdiv(problem.capacity, scratch_keys(problem))
    return has_many_rows and (segments <= _MOST_UNKNOWN_SEGMENTS or not problem.has_lengths)


def is_in_segments(problem: Problem) -> bool:
    return loads_for(problem) is Loads.SCRATCH and scratch_keys(problem) < problem.capacity


def scratch_keys(problem: Problem) -> int:
    """Each segment costs a pass over the results, so the scratch space may grow with those."""
    width = 2 * problem.kv_heads * (problem.head_dim + problem.v_dim)
    room = max(_SCRATCH_BYTES, problem.tokens * problem.group * width)
    return padded(max(room // (max(problem.batch, 1) * width), 1), 1024)


def serves_a_cache(problem: Problem) -> bool:
    """Such calls have tiles with few rows, whose keys the heads of a group must read together."""
    is_cached = problem.has_lengths or problem.paged or problem.is_converted or problem.batch_invariant
    return is_cached and not problem.eight_bits
