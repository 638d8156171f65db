"""Plans for `fwd_short`."""

from anyhead._planning import fwd_portable
from anyhead._planning.entries import SAFE_RULE, ForwardKernel, Pick
from anyhead._spec.chunks import padded, power_of_two_above
from anyhead._spec.plan import Plan, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_LONGEST, _WIDEST = 64, 128
_FEWEST_QUERIES = 9  # with fewer, the heads of a group should share a tile
_FEWEST_TILES = 512  # with fewer, the other kernels too take just a wave or two
_WARPS_PER_PROCESSOR = 32


def serves(problem: Problem, target: Gpu) -> bool:
    """Whether it does, and is the fastest."""
    is_plain = not (problem.is_converted or problem.paged or problem.gathered or problem.has_block_mask)
    has_scales = problem.has_k_scale or problem.has_row_scales
    return (
        problem.is_uniform
        and is_plain
        and not (has_scales or problem.drops or problem.batch_invariant or problem.eight_bits)
        and problem.dtype.itemsize == 2
        and _FEWEST_QUERIES <= problem.q_len <= _LONGEST
        and problem.capacity <= _LONGEST
        and max(problem.head_dim, problem.v_dim) <= _WIDEST
        and problem.batch * problem.kv_heads * problem.group >= _FEWEST_TILES
        and not fwd_portable.refusal(KERNEL.family, problem, target)
    )


def _plan(problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    block_q, block_k = (max(power_of_two_above(length), 16) for length in (problem.q_len, problem.capacity))
    stage_bytes = 2 * ((block_q + block_k) * padded(problem.head_dim) + block_k * padded(problem.v_dim))
    stages = (
        3 if 9 * stage_bytes <= target.shared_bytes else 2 if 3 * stage_bytes <= target.shared_bytes else 1
    )
    config = PortableConfig(block_q, block_k, block_q // 16, stages)
    return Plan(
        KERNEL.name, KERNEL.family, config, reason, target.name, SAFE_RULE,
        pdl=target.has_pdl,
        multiply=fwd_portable.multiply_for(KERNEL.family, problem, target),
        persistent_ctas=target.processors * _WARPS_PER_PROCESSOR // config.warps,
    )  # fmt: skip


KERNEL: ForwardKernel = ForwardKernel("fwd_short", "mma", _plan, serves)
