"""The configs worth trying, the likeliest first."""

from itertools import product

from anyhead._planning import planner
from anyhead._spec.chunks import padded, power_of_two_above
from anyhead._spec.plan import (
    Config,
    FwdDecodeConfig,
    FwdLatentSm90Config,
    FwdSm90Config,
    Multiply,
    Plan,
    PortableConfig,
)
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def candidates(plan: Plan, problem: Problem, target: Gpu) -> list[Plan]:
    """The rivals of a plan. One that the planner would have to shrink is left out."""
    configs = _configs(plan, problem)
    plans = [planner.plan_on(plan.family, problem, target, "it is being tuned", config) for config in configs]
    return [
        rival for rival, config in zip(plans, configs, strict=True) if rival.config == config != plan.config
    ]


def _configs(plan: Plan, problem: Problem) -> list[Config]:
    current = plan.config
    assert current is not None
    found: list[Config]
    if isinstance(current, FwdSm90Config):  # the planner chooses the warpgroups, from the lengths
        choices = product((64, 128), (2, 3, 4), (1, 2))
        found = [FwdSm90Config(block_k, current.warpgroups, *stages) for block_k, *stages in choices]
    elif isinstance(current, FwdDecodeConfig):
        sizes = product((32, 64, 128), (2, 4, 8), (2, 3), (1, 2, 4))
        found = [FwdDecodeConfig(current.block_q, *size) for size in sizes if 4 <= size[1] * size[3] <= 16]
    elif isinstance(current, FwdLatentSm90Config):  # shared memory and the registers leave it no choice
        found = []
    else:
        found = [*_portable(plan.family, plan.multiply, problem, current)]
    return sorted(
        found, key=lambda config: sum(value != vars(current)[name] for name, value in vars(config).items())
    )


def _portable(
    family: str, multiply: Multiply, problem: Problem, current: PortableConfig
) -> list[PortableConfig]:
    fitting = max(power_of_two_above(problem.rows), 2 if family == "tile" else 16)
    block_qs = (32, 64, 128) if fitting > 32 else (fitting,) if family == "tile" else (fitting, 64)
    stages = (2, 3) if family == "mma" else (1,)
    slices = {(current.k_slice, current.v_slice)}
    if family == "tile" and problem.head_dim % 32 == 0 and problem.head_dim > 64:
        slices.add((32, current.v_slice))
    residents = (1, 2, 4, 8) if fitting <= 64 else (current.programs_per_processor,)
    width = current.v_slice or padded(problem.v_dim)
    narrower = any(padded(dim, 8) < padded(dim) for dim in (problem.head_dim, problem.v_dim))
    step = 8 if narrower and multiply is Multiply.SWIZZLED_FMA else current.head_step
    most_per_thread = 96 if family == "tile" else 192  # scalar products hold their operands in registers too
    return [
        PortableConfig(block_q, block_k, warps, depth, *widths, resident, step)
        for block_q, block_k, warps, depth, widths, resident in product(
            block_qs, (32, 64, 128), (1, 2, 4, 8), stages, sorted(slices), residents
        )
        if 4 <= block_q * (block_k + width) // (32 * warps) <= most_per_thread  # of scores and sums
    ]
