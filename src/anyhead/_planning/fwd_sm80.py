"""Plans for `fwd_sm80`, in its three families."""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from anyhead._kernels.fwd_sm80.config import FwdSm80Config
from anyhead._planning import fwd_portable, sm80
from anyhead._planning.entries import ForwardKernel, Pick, TableFormat
from anyhead._planning.scratch import holds_whole_cache
from anyhead._planning.split_kv import with_splits
from anyhead._planning.tables import keys
from anyhead._spec.chunks import padded
from anyhead._spec.formats import FORMAT_OF_DTYPE
from anyhead._spec.plan import Config, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_NAME = "fwd_sm80"
_FEW_ROWS = 32
_FEW_KEYS = 128  # for each SM
_FEWEST_ROWS_FOR_SCRATCH = 512  # of an average sequence
_ROW_LIMITS = (16, 32, 64)
# The fastest first, as (block_q, block_k, warps, CTAs on an SM, teams). With 32 rows a warp reads shared
# memory half as often as with 16, and two CTAs drift apart, so that one's softmax meets the other's products.
_TILES = (
    *((128, 64, 4, 3, 1), (128, 64, 4, 2, 1), (128, 32, 4, 2, 1), (64, 64, 4, 2, 1)),
    *((128, 64, 8, 1, 1), (128, 32, 8, 1, 1), (64, 32, 4, 2, 1)),
    *((64, 32, 8, 1, 2), (64, 16, 8, 1, 2), (32, 32, 4, 2, 2), (32, 16, 4, 2, 2)),
    *((32, 32, 8, 1, 4), (32, 16, 8, 1, 4), (16, 32, 4, 2, 4), (16, 16, 4, 2, 4), (16, 16, 4, 1, 4)),
    *((64, 32, 4, 1, 1), (64, 16, 4, 1, 1)),
)
_SCALAR_TILES = (
    (128, 64, 4, 2, 1),
    (128, 32, 4, 2, 1),
    (128, 64, 4, 1, 1),
    (128, 32, 4, 1, 1),
    (64, 32, 4, 2, 1),
    (64, 32, 4, 1, 1),
)


def takes(family: str, problem: Problem, target: Gpu) -> bool:
    """Few rows of a narrow head would leave most of a tile empty."""
    problem = problem.in_codes(has_v=False) if problem.eight_bits else problem
    return (
        sm80.serves(problem, target, is_scalar=family == "tile")
        and not fwd_portable.refusal(family, problem, target)
        and (problem.rows > _FEW_ROWS or problem.v_dim > sm80.WIDEST_WHOLE_HEAD or problem.batch_invariant)
        and _safe_config(family, *_as_planned(problem, target), target) is not None
    )


def _as_planned(problem: Problem, target: Gpu) -> tuple[Problem, bool]:
    """Only as much as bears on the config; and whether there are few keys for each SM."""
    problem = problem.in_any_batch() if problem.batch_invariant else problem
    rows = min(padded(problem.rows), _ROW_LIMITS[-1] + 1)
    is_short = problem.batch * problem.kv_heads * problem.kv_len <= _FEW_KEYS * target.processors
    return problem.at_any_length()._replace(q_len=rows, group=1, selects_per_query=False), is_short


def _uses_scratch(family: str, problem: Problem) -> bool:
    """Otherwise each tile converts the rows anew. That is little beside scalar products."""
    may_copy = problem.is_converted and family != "tile" and not (problem.gathered or problem.batch_invariant)
    return may_copy and _pays_for_scratch(problem) and holds_whole_cache(problem)


def _pays_for_scratch(problem: Problem) -> bool:
    return problem.tokens * problem.group >= _FEWEST_ROWS_FOR_SCRATCH * problem.batch


def _plan(family: str, problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    problem = problem.in_codes(has_v=False) if problem.eight_bits else problem
    if uses_scratch := _uses_scratch(family, problem):
        plain = FORMAT_OF_DTYPE[problem.dtype]
        problem = problem._replace(k_format=plain, v_format=plain)
    planned = _as_planned(problem, target)
    key, safe = _key(family, *planned), _safe_config(family, *planned, target)
    assert safe is not None and isinstance(target, Nvidia)
    config, tuning = pick(key, safe)
    assert isinstance(config, FwdSm80Config)
    config = config if _fits(config, family, problem, target) else safe
    multiply = fwd_portable.multiply_for(family, problem, target)
    plan = Plan(
        _NAME, family, config, reason, target.name, tuning, key, target.has_pdl, multiply,
        scratch_keys=problem.capacity if uses_scratch else 0,
    )  # fmt: skip
    if problem.batch_invariant:
        return plan
    return with_splits(plan, problem, target, config.programs_per_processor, spares_memory=family != "tile")


def _is_plain(problem: Problem) -> bool:
    has_options = (
        problem.biased or problem.mask_itemsize or problem.drops or problem.gathered or problem.eight_bits
    )
    return not (has_options or problem.has_k_scale)


def _key(family: str, problem: Problem, is_short: bool) -> TableKey:
    return (
        ("head_dim", padded(problem.head_dim, 8)),
        ("v_dim", padded(problem.v_dim, 8)),
        ("v_in_k", problem.v_in_k),
        ("bits", 32 if family == "tile" else 16),
        ("storage", "converted" if problem.is_converted else "native"),
        ("plain", _is_plain(problem)),
        ("short", is_short),
        ("rows", keys.rows(_ROW_LIMITS, max(problem.rows, 1))),
    )


@lru_cache(maxsize=1024)
def _safe_config(family: str, problem: Problem, is_short: bool, target: Nvidia) -> FwdSm80Config | None:
    """The first tile that fits, among those with the fewest drawbacks.

    Under `batch_invariant` the tile sets a row's bits, so no layout may bear on it.
    """
    most_rows = max(2 * problem.rows - 1, 64 if problem.v_dim <= sm80.WIDEST_WHOLE_HEAD else 16)

    def drawbacks(config: FwdSm80Config) -> tuple[bool, ...]:
        has_narrow_warps = config.warp_rows == 16 and config.teams == 1
        reads_q_often = has_narrow_warps and config.q_in_registers < problem.head_dim
        needs_many_splits = is_short and config.teams > 1 and config.programs_per_processor > 1
        return config.block_q > most_rows, reads_q_often, needs_many_splits

    configs = (
        _within_registers(tile, family, problem) for tile in (_SCALAR_TILES if family == "tile" else _TILES)
    )
    return min((x for x in configs if x and _fits(x, family, problem, target)), key=drawbacks, default=None)


def _within_registers(tile: tuple[int, ...], family: str, problem: Problem) -> FwdSm80Config | None:
    """With as much of Q in registers as leaves none spilled. The constants are from the compiler's counts."""
    block_q, block_k, warps, ctas, teams = tile
    config = FwdSm80Config(block_q, block_k, warps, ctas, 0, teams)
    per_row = config.columns(problem.v_dim) + config.block_k + (48 if _is_plain(problem) else 64)
    widest, tiles = max(problem.head_dim, problem.v_dim), config.warp_rows // 16
    loads = sm80.load_registers(config.block_k, widest, config.warps, family != "mma") // config.teams
    if family == "tile":  # its operands, and scores that wait for their bias
        loads += 32 + (0 if _is_plain(problem) else config.block_k // 4)
    columns = sm80.columns_in_registers(
        20 + tiles * per_row // 2 + loads, config.warps, ctas, 4 * tiles, config.columns(problem.head_dim)
    )
    return None if columns is None else replace(config, q_in_registers=0 if family == "tile" else columns)


def _fits(config: FwdSm80Config, family: str, problem: Problem, target: Nvidia) -> bool:
    step = 8 * config.teams if config.teams > 1 else 1
    return (
        config.warp_rows in (16, 32)
        and config.teams <= (1 if family == "tile" else config.warps)
        and problem.head_dim % step == problem.v_dim % step == 0
        and shared_bytes(config, problem, family == "tile")
        <= target.shared_bytes_of(config.programs_per_processor)
    )


def shared_bytes(config: FwdSm80Config, problem: Problem, is_scalar: bool) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    return config.buffers(problem.head_dim, problem.v_dim, problem.v_in_k, is_scalar).end + sm80.TRITONS_BYTES


def _candidates(plan: Plan, problem: Problem) -> list[Config]:
    assert isinstance(plan.config, FwdSm80Config)
    teams = {plan.config.teams, 4} if plan.config.teams > 1 else {1}
    tiles = [
        (rows * warps // count, block_k, warps, ctas, count)
        for rows, block_k, warps, ctas, count in product(
            (16, 32), (16, 32, 64, 128), (4, 8), (1, 2, 3, 4), sorted(teams)
        )
        if 8 <= warps * ctas <= 16 or ctas == plan.config.programs_per_processor
    ]
    most = [config for tile in tiles if (config := _within_registers(tile, plan.family, problem))]
    return [*most, *(replace(config, q_in_registers=0) for config in most if config.q_in_registers)]


_TABLE = TableFormat(
    family="sm80",
    config=FwdSm80Config,
    legal={
        "block_q": (16, 32, 64, 128, 256),
        "block_k": (16, 32, 64, 128),
        "warps": (4, 8),
        "programs_per_processor": (1, 2, 3, 4),
        "q_in_registers": tuple(range(0, 513, 16)),
        "teams": (1, 2, 4),
    },
    key={
        **dict.fromkeys(("head_dim", "v_dim"), lambda value: padded(keys.HEAD(value), 8)),
        "v_in_k": keys.FLAG,
        "bits": keys.one_of(16, 32),
        "storage": keys.one_of("native", "converted"),
        "plain": keys.FLAG,
        "short": keys.FLAG,
        "rows": partial(keys.rows, _ROW_LIMITS),
    },
    runs_on=lambda target: isinstance(target, Nvidia),
)
KERNELS = tuple(
    ForwardKernel(
        _NAME,
        family,
        partial(_plan, family),
        partial(takes, family),
        candidates=_candidates,
        table=_TABLE,
        is_default=True,
    )
    for family in fwd_portable.FAMILIES
)
