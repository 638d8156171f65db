"""Plans for `bwd_selected`, which multiplies as `bwd_portable` does."""

from dataclasses import replace

import torch

from anyhead._planning import bwd_portable
from anyhead._planning.entries import BackwardKernel
from anyhead._spec.chunks import padded, power_of_two_above
from anyhead._spec.plan import BackwardPlan, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def _plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    """The more rows a tile has, the fewer terms are added to each key. Every head goes in slices."""
    portable = bwd_portable.KERNEL.plan(problem, target, forced)
    most = 32 if portable.multiply.in_fp32 or problem.dtype == torch.float32 else 64
    rows, *widths = (
        min(power_of_two_above(padded(x)), most)
        for x in (max(problem.rows, 1), problem.head_dim, problem.v_dim)
    )
    config = PortableConfig(rows, 32, 4, 1, *widths)
    return replace(portable, kernel=KERNEL.name, passes=("qkv",), configs=(config,), queries=config)


KERNEL: BackwardKernel = BackwardKernel(
    "bwd_selected", _plan, lambda problem, target, forced: problem.gathered
)
