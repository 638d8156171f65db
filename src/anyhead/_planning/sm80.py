"""What the kernels on mma.sync require, and how much of a held operand their registers can take."""

from typing import TypeGuard

import torch

from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia, thread_registers

WIDEST_WHOLE_HEAD = 256  # teams of warps share a wider one
TRITONS_BYTES = 256  # of shared memory, for its reductions


def is_tuned_for(target: Gpu) -> TypeGuard[Nvidia]:
    """Whether its tensor cores have no faster instruction."""
    return isinstance(target, Nvidia) and (75 <= target.capability < 90 or target.capability // 10 == 12)


def serves(problem: Problem, target: Gpu, is_scalar: bool = False) -> bool:
    if not isinstance(target, Nvidia) or not target.runs_gluon or target.is_interpreted:
        return False
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return False
    return is_scalar or (is_tuned_for(target) and (problem.dtype == torch.float16 or target.capability >= 80))


def load_registers(rows: int, dim: int, warps: int, before_sm80: bool) -> int:
    """A thread's, for blocks of one tensor: the rows on their way, or else the copies' addresses."""
    if before_sm80:
        return max(rows // warps, 8) * padded(dim, 32) // 64 + 12
    copies = cdiv(rows * dim, 256 * warps)
    return copies // 2 if dim.bit_count() == 1 else copies * (2 if dim % 16 else 3)


def columns_in_registers(needed: int, warps: int, ctas: int, per_unit: int, dim: int) -> int | None:
    """Of a held operand, beside the `needed` registers. None if even those are too many."""
    spare = thread_registers(warps, ctas) - needed
    return None if spare < 0 else min(spare // per_unit * 16, padded(dim))
