"""`fwd_portable`'s rows in a tuning table, and the configs that the tuner tries."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from anyhead._planning.entries import TableFormat
from anyhead._planning.tables import keys
from anyhead._spec.chunks import padded, power_of_two_above
from anyhead._spec.plan import Config, Multiply, Plan, PortableConfig, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

MANY_ROWS = 1024
_SLICES = (0, 16, 32, 64, 128, 256)


def _row_limits(family: str) -> tuple[int, ...]:
    return (2, 4, 8, 16, 32) if family == "tile" else (16, 32, MANY_ROWS)


def key_for(family: str, problem: Problem) -> TableKey:
    return (
        ("head_dim", padded(problem.head_dim)),
        ("v_dim", padded(problem.v_dim)),
        ("v_in_k", problem.v_in_k),
        ("bits", problem.dtype.itemsize * 8),
        ("storage", storage_of(problem)),
        ("rows", keys.rows(_row_limits(family), max(problem.rows, 1))),
    )


def storage_of(problem: Problem) -> str:
    if problem.k_format.block > 1 or problem.v_format.block > 1:  # decoded in fp16 for fp16, or else in fp32
        return "blocks" if problem.dtype == torch.float16 else "wide blocks"
    return "native" if problem.dtype == problem.k_format.dtype == problem.v_format.dtype else "converted"


def table_format(family: str, runs_on: Callable[[Gpu], bool]) -> TableFormat:
    storage = keys.one_of("native", "converted", "blocks", "wide blocks")
    return TableFormat(
        family=family,
        config=PortableConfig,
        legal={
            "block_q": (2, 4, 8, 16, 32, 64, 128, 256),
            "block_k": (16, 32, 64, 128, 256),
            "warps": (1, 2, 4, 8, 16),
            "stages": (1, 2, 3, 4),
            "k_slice": _SLICES,
            "v_slice": _SLICES,
            "programs_per_processor": (1, 2, 3, 4, 6, 8),
            "head_step": (8, 16),
        },
        key={
            **dict.fromkeys(("head_dim", "v_dim"), lambda value: padded(keys.HEAD(value))),
            "v_in_k": keys.FLAG,
            "bits": keys.one_of(16) if family == "turing" else keys.one_of(16, 32),
            "storage": lambda value: storage(str(value).replace("_", " ")),
            "rows": partial(keys.rows, _row_limits(family)),
        },
        runs_on=runs_on,
        check=partial(_check_storage, family),
    )


def _check_storage(family: str, when: keys.When) -> None:
    if when.get("storage") == "blocks" and when.get("bits") == 32:
        raise keys.NeverMatches("storage='blocks' is for fp16; with bits=32 use 'wide blocks'")
    if when.get("storage") == "wide blocks" and family == "turing":
        raise keys.NeverMatches("storage='wide blocks' is not for fp16; with turing use 'blocks'")


def candidates(plan: Plan, problem: Problem) -> list[Config]:
    family, multiply, current = plan.family, plan.multiply, plan.config
    assert isinstance(current, PortableConfig)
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
        if 4 <= block_q * (block_k + width) // (32 * warps) <= most_per_thread  # of scores and accumulators
    ]
