"""Plans for `bwd_sm90`."""

from dataclasses import replace

from anyhead._kernels.bwd_sm90.config import BwdSm90Config
from anyhead._planning import bwd_portable, sm90
from anyhead._planning.entries import BackwardKernel
from anyhead._spec.chunks import tma_edges
from anyhead._spec.plan import BackwardPlan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def _claims(problem: Problem, target: Gpu, forced: str | None) -> bool:
    refusal = sm90.refusal(problem, target) or sm90.size_refusal(problem)
    return forced in (None, "hopper") and bwd_portable.is_plain(problem) and not refusal


def _plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    passes = bwd_portable.passes_for((tma_edges(problem.head_dim)[-1] + tma_edges(problem.v_dim)[-1]) // 2)
    configs = tuple(_config(problem, target, which) for which in passes)
    return replace(
        bwd_portable.KERNEL.plan(problem, target, forced), kernel=KERNEL.name, passes=passes, configs=configs
    )


def _config(problem: Problem, target: Gpu, which: str) -> BwdSm90Config:
    """Three warpgroups, if they can hold the accumulators; and long steps, if two fit shared memory."""
    k, v = tma_edges(problem.head_dim)[-1], tma_edges(problem.v_dim)[-1]
    warpgroups = 3 if (max(k, v) <= 128 if which == "q" else k + v <= 96) else 2
    room = target.shared_bytes - 1024 - 2 * 64 * warpgroups * (k if which == "v" else k + v)
    rows = room // (2 * (k + v) + 12)  # with their three statistics
    step = 64 if rows >= 128 else 32
    return BwdSm90Config(step, warpgroups, min(rows // step, 4))


KERNEL: BackwardKernel = BackwardKernel("bwd_sm90", _plan, _claims)
