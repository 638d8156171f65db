"""Plans for `fwd_latent_sm90`. Shared memory and the registers leave it only one config."""

from anyhead._kernels.fwd_latent_sm90.config import FwdLatentSm90Config
from anyhead._planning import sm90
from anyhead._planning.entries import SAFE_RULE, ForwardKernel, Pick
from anyhead._planning.split_kv import with_splits
from anyhead._spec.plan import LEAST_PAGE, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_CONFIG = FwdLatentSm90Config(block_q=64, block_k=64, stages=3)
_FEWEST_ROWS = 17
_SCRATCH_BYTES = 64 * 2**20


def _claims(problem: Problem, target: Gpu) -> bool:
    rest = problem.head_dim - problem.v_dim
    return (
        problem.v_in_k and problem.v_dim in (256, 512) and problem.head_dim > 256 and rest in range(0, 65, 8)
    )


def _layout_refusal(problem: Problem) -> str | None:
    if problem.packed and not problem.paged:  # its descriptor would take a sequence for a batch entry
        return "hopper takes packed latent queries only over a paged cache"
    scratch_bytes = 2 * problem.batch * problem.capacity * problem.kv_heads * problem.head_dim
    if problem.suits_scratch and (problem.paged or scratch_bytes > _SCRATCH_BYTES):  # it takes no segments
        return f"hopper cannot dequantise this latent cache in {problem.k_format.name} to its scratch space"
    return sm90.NO_PAGES if problem.gathered or problem.page_size % LEAST_PAGE else None


def _plan(problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    keys = problem.capacity if problem.suits_scratch else 0
    unsplit = Plan(
        KERNEL.name, KERNEL.family, _CONFIG, reason, target.name, SAFE_RULE, pdl=True, scratch_keys=keys
    )
    return with_splits(unsplit, problem, target, 1)


KERNEL: ForwardKernel = ForwardKernel(
    name="fwd_latent_sm90",
    family="hopper",
    plan=_plan,
    claims=_claims,
    refusal=lambda problem, target: sm90.refusal(problem, target, _layout_refusal(problem)),
    drawback=lambda problem, target: sm90.drawback(problem, problem.rows >= _FEWEST_ROWS),
    merit=sm90.MERIT,
)
