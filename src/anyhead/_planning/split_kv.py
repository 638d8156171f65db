"""How many programs share the keys of a tile of packed rows."""

from dataclasses import replace
from functools import lru_cache

from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import MAX_BALANCED_BATCH, MAX_LISTED_BATCH, MAX_SPLITS, Listing, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import KB, Gpu

_FEWEST_KEYS_TO_SPLIT = 512
_BALANCED_WAVES = 2  # splits of unlike sizes end together only if there are several to a processor
_FEWEST_KEYS_TO_BALANCE = 2048
_MOST_PARTIAL_BYTES = 64 * 2**20


def with_splits(
    plan: Plan,
    problem: Problem,
    target: Gpu,
    per_processor: int,
    slices: int = 1,
    together: int = 1,
    spares_memory: bool = True,
) -> Plan:
    """Splitting aims for `per_processor` programs on each.

    A kernel that is far from the memory's speed can run all heads side by side, and so split its last wave.
    """
    assert plan.config is not None
    block_q, block_k = plan.config.block_q, plan.config.block_k
    rows_per_token = padded(problem.group, block_q) if problem.selects_per_query else problem.group
    m_tiles = cdiv(cdiv(problem.tokens, max(problem.batch, 1)) * rows_per_token, block_q)
    tiles = problem.batch * m_tiles * problem.kv_heads * slices // together
    room = target.processors * per_processor
    if plan.pdl and tiles <= room:
        plan = replace(plan, least_shared=target.shared_bytes // (per_processor + 1) + KB)
    if problem.kv_len < _FEWEST_KEYS_TO_SPLIT or not tiles:
        return plan
    balances = _is_worth_balancing(problem)
    if balances and (problem.packed or problem.batch > MAX_BALANCED_BATCH):
        return replace(plan, listing=listing_for(problem, block_q * together, room, False))
    if balances and m_tiles <= 2:
        most = problem.kv_len // _FEWEST_KEYS_TO_SPLIT
        splits = 1 + min(max(_BALANCED_WAVES * room // tiles, 1), most)
        return replace(plan, splits=splits, balances=True, wave=room * problem.batch // tiles)
    has_even_rows = problem.kv_heads == slices == 1 and not problem.packed and not problem.selects_per_query
    whole = tiles // room * room if has_even_rows and problem.q_len * 4 <= problem.kv_len else 0
    if not (spares_memory or problem.uneven or problem.selects_per_query or block_q % problem.group):
        whole = max(tiles - padded(tiles % room, problem.kv_heads), 0)
    if not 0 < tiles - whole < 2 * room:
        return plan
    overhead = 4 * block_q if spares_memory else block_q // 2
    splits = _soonest_splits(tiles - whole, room, cdiv(problem.kv_len, block_k), block_k, overhead)
    return replace(plan, splits=splits, whole_tiles=whole if splits > 1 else 0)


def listing_for(problem: Problem, block_q: int, programs: int, is_persistent: bool) -> Listing:
    """A kernel that is not persistent launches a program for each item that there may be."""
    most = _MOST_PARTIAL_BYTES // (4 * problem.v_dim)
    if not is_persistent:
        return Listing(programs, _BALANCED_WAVES, min(2 * _BALANCED_WAVES * programs * block_q, most))
    rows = problem.tokens * problem.kv_heads * problem.group
    return Listing(programs, 3, min(9 * programs // 2 * block_q, rows * cdiv(problem.capacity, 256), most))


def _is_worth_balancing(problem: Problem) -> bool:
    return (
        problem.has_lengths
        and not problem.gathered
        and 1 < problem.batch <= MAX_LISTED_BATCH
        and _FEWEST_KEYS_TO_BALANCE <= problem.kv_len < 2**31 // problem.batch
    )


@lru_cache(maxsize=1024)  # a growing cache asks again for each token
def _soonest_splits(tiles: int, room: int, blocks: int, block_k: int, overhead: int) -> int:
    """The count whose waves of programs end soonest. `overhead` is a program's start and combine, in keys."""

    def duration(splits: int) -> int:
        return cdiv(tiles * splits, room) * (cdiv(blocks, splits) * block_k + overhead)

    return min(range(1, min(blocks, MAX_SPLITS, 5 * room // tiles) + 1), key=duration)
