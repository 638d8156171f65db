"""Compiles candidates in other processes, into the disk cache."""

import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.pool import Pool

import torch

from anyhead._bench.inputs import meta_call
from anyhead._bench.rows import Row
from anyhead._interface.dispatch import planned_launches
from anyhead._spec.plan import Plan
from anyhead._spec.target import Gpu


@contextmanager
def compilers() -> Iterator[Pool]:
    """They leave an interrupt to this process, which ends them."""
    ignore_interrupt = (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("spawn").Pool(
        min(os.cpu_count() or 1, 16), signal.signal, ignore_interrupt
    ) as pool:
        yield pool


def compiled(
    pool: Pool, row: Row, dtype: torch.dtype, target: Gpu, plans: list[Plan], deadline: float
) -> list[Plan]:
    """Those of the plans that compile in time and fit shared memory."""
    call = meta_call(row, dtype)
    kernels = {plan: planned_launches(call, target, plan)[0].variant() for plan in plans}
    first_users = {variant: plan for plan, variant in reversed(kernels.items())}
    tasks = {
        variant: pool.apply_async(_compile, (row, dtype, target, first_users[variant], deadline))
        for variant in dict.fromkeys(kernels.values())
    }
    for task in tasks.values():
        task.wait(max(deadline - time.time(), 0))
    return [
        plan for plan in plans if (task := tasks[kernels[plan]]).ready() and task.successful() and task.get()
    ]


def _compile(row: Row, dtype: torch.dtype, target: Gpu, plan: Plan, deadline: float) -> bool:
    from anyhead._kernels.runtime import compile_variant

    if time.time() > deadline:
        return False
    launches = planned_launches(meta_call(row, dtype), target, plan)
    return all(
        compile_variant(launch.variant(), target).metadata.shared <= target.shared_bytes
        for launch in launches
    )
