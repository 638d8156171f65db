"""Plans for `fwd_latent_sm90`. Shared memory and the registers leave it only one config."""

from anyhead._kernels.fwd_latent_sm90.config import FwdLatentSm90Config
from anyhead._planning import sm90
from anyhead._planning.entries import SAFE_RULE, ForwardKernel, Pick
from anyhead._planning.scratch import holds_whole_cache
from anyhead._planning.split_kv import with_splits
from anyhead._spec.plan import LEAST_PAGE, Loads, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_CONFIG = FwdLatentSm90Config(block_q=64, block_k=64, stages=3)
_FEWEST_ROWS = 17
_FEWEST_ROWS_FOR_SCRATCH = 256


def _claims(problem: Problem, target: Gpu) -> bool:
    rest = problem.head_dim - problem.v_dim
    is_latent = problem.v_in_k and problem.v_dim in (256, 512) and problem.head_dim > 256
    return is_latent and rest in range(0, 65, 8) and not problem.eight_bits


def _loads(problem: Problem) -> Loads:
    return Loads.SCRATCH if problem.is_converted else Loads.PAGES if problem.paged else Loads.TMA


def _refusal(problem: Problem, target: Gpu) -> str | None:
    if objection := sm90.refusal(problem, target):
        return objection
    if problem.drops:
        return "hopper has dropout only for head sizes up to 256"
    if problem.has_block_mask:
        return "hopper takes a BlockMask only for head sizes up to 256"
    if problem.batch_invariant:
        return "under batch_invariant(), hopper takes head sizes up to 256"
    if problem.is_converted:
        if holds_whole_cache(problem):
            return None
        return f"hopper cannot dequantise this latent cache in {problem.k_format.name} to its scratch space"
    if problem.packed and not problem.paged:  # its descriptor would take a sequence for a batch entry
        return "hopper takes packed latent queries only over a paged cache"
    if problem.run < LEAST_PAGE:
        return f"hopper takes a latent cache's pages only in multiples of {LEAST_PAGE}"
    return None if problem.aligned and problem.aligned_queries else sm90.UNALIGNED


def _drawback(problem: Problem, target: Gpu) -> str | None:
    if problem.rows < _FEWEST_ROWS:
        return sm90.mostly_empty(problem)
    if problem.is_converted and problem.rows < _FEWEST_ROWS_FOR_SCRATCH:
        return "there are too few queries to pay for dequantising K and V ahead"
    return None


def _plan(problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    unsplit = Plan(
        KERNEL.name, KERNEL.family, _CONFIG, reason, target.name, SAFE_RULE,
        pdl=True, scales_partials=True,
        loads=_loads(problem), scratch_keys=problem.capacity if problem.is_converted else 0,
    )  # fmt: skip
    return with_splits(unsplit, problem, target, 1)


KERNEL: ForwardKernel = ForwardKernel(
    name="fwd_latent_sm90",
    family="hopper",
    plan=_plan,
    claims=_claims,
    refusal=_refusal,
    drawback=_drawback,
    merit=sm90.MERIT,
)
