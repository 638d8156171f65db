"""The configs worth trying, the likeliest first."""

from dataclasses import replace
from itertools import product

from anyhead._spec.chunks import padded, power_of_two_above
from anyhead._spec.plan import Config, HopperConfig, PortableConfig
from anyhead._spec.problem import Problem


def candidates(family: str, problem: Problem, current: Config) -> list[Config]:
    found: list[Config]
    if isinstance(current, HopperConfig):  # the planner chooses the warpgroups, from the lengths
        queries = ((True, 1), (False, 1), (False, 2))
        choices = product((64, 128), (2, 4), queries, (True, False), (False, True))
        found = [
            HopperConfig(k, current.warpgroups, stages, *q, turns, late)
            for k, stages, q, turns, late in choices
        ]
    else:
        found = [*_portable(family, problem, current)]
    return sorted(
        found, key=lambda config: sum(value != vars(current)[name] for name, value in vars(config).items())
    )


def _portable(family: str, problem: Problem, current: PortableConfig) -> list[PortableConfig]:
    fitting = max(power_of_two_above(problem.rows), 2 if family == "tile" else 16)
    block_qs = (32, 64, 128) if fitting > 32 else (fitting,) if family == "tile" else (fitting, 64)
    stages = (2, 3) if family == "mma" else (1,)
    slices = {(current.k_slice, current.v_slice)} | ({(32, current.v_slice)} if family == "tile" else set())
    residents = (1, 2, 4, 8) if fitting <= 64 else (current.programs_per_processor,)
    width = current.v_slice or padded(problem.v_dim)
    return [
        replace(PortableConfig(block_q, block_k, warps, depth, *widths), programs_per_processor=resident)
        for block_q, block_k, warps, depth, widths, resident in product(
            block_qs, (32, 64, 128), (1, 2, 4, 8), stages, sorted(slices), residents
        )
        if 4 <= block_q * (block_k + width) // (32 * warps) <= 192  # a thread's scores and sums
    ]
