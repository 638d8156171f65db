"""What all the kernels that load through TMA require of a call."""

from typing import TypeGuard

import torch

from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

MERIT = "TMA can address these tensors, and the queries fill its tiles"
NO_PAGES = "TMA cannot address paged or selected keys"
WIDEST_HEAD = 256
_FEWEST_ROWS_FOR_SCRATCH = 256


def is_sm90(target: Gpu) -> TypeGuard[Nvidia]:
    return isinstance(target, Nvidia) and target.capability == 90


def refusal(problem: Problem, target: Gpu, of_layout: str | None) -> str | None:
    """`of_layout` is the kernel's own objection to the head sizes or the pages."""
    if not is_sm90(target):
        return f"hopper needs sm_90, not {target.name}"
    if not target.runs_gluon:
        return "hopper needs Gluon, which fails with this Triton"
    if problem.batch_invariant:
        return "under batch_invariant(), hopper would let a row's neighbours bear on its bits"
    if problem.drops:
        return "hopper has no dropout"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"hopper multiplies in float16 or bfloat16, not {problem.dtype}"
    if not (problem.suits_scratch or problem.dtype == problem.k_format.dtype == problem.v_format.dtype):
        return (
            f"hopper cannot convert {problem.k_format.name} K and {problem.v_format.name} V as it loads them"
        )
    if not (of_layout or problem.aligned or problem.suits_scratch):
        return "TMA needs contiguous heads that start on 16-byte boundaries"
    return of_layout


def layout_refusal(problem: Problem) -> str | None:
    """Of the kernels that have a TMA descriptor for each chunk of a head."""
    if any(dim % 8 or dim > WIDEST_HEAD for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {WIDEST_HEAD}, not {sizes}"
    return NO_PAGES if problem.gathered or problem.paged else None


def drawback(problem: Problem, fills_tiles: bool) -> str | None:
    if not fills_tiles:
        return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
    if problem.suits_scratch and problem.rows < _FEWEST_ROWS_FOR_SCRATCH:
        return "there are too few queries to pay for dequantising K and V ahead"
    return None
