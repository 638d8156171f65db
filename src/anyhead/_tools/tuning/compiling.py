"""Compiles candidates in other processes, into the disk cache."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from multiprocessing.pool import AsyncResult
from typing import Any

import torch

from anyhead._api.dispatch.forward import plan_for, planned_launches
from anyhead._spec.plan import Plan
from anyhead._spec.problem import describe
from anyhead._spec.target import Gpu
from anyhead._tools.bench.inputs import meta_call
from anyhead._tools.bench.rows import Row
from anyhead._tools.tuning.candidates import candidates

NOT_TRIED = "not tried"
Entrants = dict[Plan, str | None]  # with what rules each one out, if anything does


def compile_candidates(
    rows: list[Row],
    dtype: torch.dtype,
    target: Gpu,
    deadline: float,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> dict[Row, Entrants]:
    """The shapes take turns, so that each has its likeliest candidates when the time is up."""
    calls = {row: meta_call(row, dtype) for row in rows}
    current = {row: plan_for(call, target) for row, call in calls.items()}
    rivals = {row: candidates(current[row], describe(call), target) for row, call in calls.items()}
    queues = [[(row, plan) for plan in (current[row], *rivals[row])] for row in rows]
    kernel_of = {
        (row, plan): planned_launches(calls[row], target, plan)[0].variant()
        for turn in zip_longest(*queues)
        for row, plan in filter(None, turn)
    }
    ignore_interrupt = (signal.SIGINT, signal.SIG_IGN)  # this process takes it, and ends them
    processes = min(os.cpu_count() or 1, 16)
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, ignore_interrupt) as pool:
        tasks: dict[Any, AsyncResult[str | None]] = {}
        for (row, plan), kernel in kernel_of.items():
            if kernel not in tasks:
                tasks[kernel] = pool.apply_async(_compile, (row, dtype, target, plan))
        for task in progress(list(tasks.values())):
            task.wait(max(deadline - time.time(), 0))
    return {row: {plan: _objection(tasks[kernel_of[row, plan]]) for plan in rivals[row]} for row in rows}


def _objection(task: "AsyncResult[str | None]") -> str | None:
    if not task.ready():
        return NOT_TRIED
    return task.get() if task.successful() else "failed to compile"


def _compile(row: Row, dtype: torch.dtype, target: Gpu, plan: Plan) -> str | None:
    from anyhead._runtime.compat import shared_bytes
    from anyhead._runtime.compiler import compile_variant

    launches = planned_launches(meta_call(row, dtype), target, plan)
    needed = max(shared_bytes(compile_variant(launch.variant(), target)) for launch in launches)
    return None if needed <= target.shared_bytes else "too large"
