"""What all the kernels that load through TMA require of a call."""

from typing import TypeGuard

import torch

from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

MERIT = "TMA can address these tensors, and the queries fill its tiles"
UNALIGNED = "TMA needs contiguous heads that start on 16-byte boundaries"
WIDEST_HEAD = 256


def is_sm90(target: Gpu) -> TypeGuard[Nvidia]:
    return isinstance(target, Nvidia) and target.capability == 90


def refusal(problem: Problem, target: Gpu) -> str | None:
    if not is_sm90(target):
        return f"hopper needs sm_90, not {target.name}"
    if not target.runs_gluon:
        return "hopper needs Gluon, which fails with this Triton"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"hopper multiplies in float16 or bfloat16, not {problem.dtype}"
    return "TMA cannot address selected keys" if problem.gathered else None


def size_refusal(problem: Problem) -> str | None:
    """Of the kernels that have a TMA descriptor for each chunk of a head."""
    if any(dim % 8 or dim > WIDEST_HEAD for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {WIDEST_HEAD}, not {sizes}"
    return None


def mostly_empty(problem: Problem) -> str:
    return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
