"""Plans for the hopper family's kernel for wide heads whose V lies within K."""

from anyhead._planning.split_kv import with_splits
from anyhead._planning.tables import table
from anyhead._spec.plan import FwdLatentSm90Config, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

CONFIG = FwdLatentSm90Config(block_q=64, block_k=64, stages=3)
FEWEST_ROWS = 17
_SCRATCH_BYTES = 64 * 2**20


def fits(problem: Problem) -> bool:
    rest = problem.head_dim - problem.v_dim
    return (
        problem.v_in_k and problem.v_dim in (256, 512) and problem.head_dim > 256 and rest in range(0, 65, 8)
    )


def fits_scratch(problem: Problem) -> bool:
    """The cache is decoded in one piece."""
    return (
        not problem.paged
        and 2 * problem.batch * problem.capacity * problem.kv_heads * problem.head_dim <= _SCRATCH_BYTES
    )


def plan(problem: Problem, target: Gpu, reason: str) -> Plan:
    scratch_keys = problem.capacity if problem.suits_scratch else 0
    unsplit = Plan("hopper", CONFIG, reason, target.name, table.NO_ROW, pdl=True, scratch_keys=scratch_keys)
    return with_splits(unsplit, problem, target, 1)
