"""Finds a faster config for one shape."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from anyhead._api.dispatch import forward
from anyhead._spec.plan import Plan
from anyhead._spec.target import Gpu
from anyhead._tools.bench.inputs import make_inputs
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import microseconds
from anyhead._tools.tuning.compiling import NOT_TRIED, Entrants

_LEAST_GAIN = 0.02
_FINALISTS = 3


class Outcome(NamedTuple):
    plan: Plan  # the winner, or the plan that there was
    before_us: float
    after_us: float
    verdicts: Counter[str]


def search(
    row: Row, dtype: torch.dtype, device: torch.device, target: Gpu, entrants: Entrants, deadline: float
) -> Outcome:
    from anyhead._runtime import launcher

    inputs = make_inputs(row, dtype, device)
    calls = inputs.calls()
    current = forward.plan_for(calls[0])
    exact = inputs.exact()

    def objection(plan: Plan) -> str | None:
        if not exact.error_of(forward.execute(calls[0], plan)[0]) <= exact.limit:
            return "wrong"
        return (
            "spilled" if launcher.spills(forward.planned_launches(calls[0], target, plan), device) else None
        )

    def time_of(plan: Plan, **brevity: int) -> float:
        return microseconds([partial(forward.execute, call, plan) for call in calls], device, **brevity)

    usable = [plan for plan, verdict in entrants.items() if verdict is None]
    outcome = choose(current, usable, objection, partial(time_of, count=4, replays=1), time_of, deadline)
    outcome.verdicts.update(filter(None, entrants.values()))
    return outcome


def choose(
    current: Plan,
    plans: list[Plan],
    objection: Callable[[Plan], str | None],
    rough_time_of: Callable[[Plan], float],
    time_of: Callable[[Plan], float],
    deadline: float,
) -> Outcome:
    """The fastest must then win three rounds against the current plan, by more than either one's spread."""
    verdicts: Counter[str] = Counter()
    times = {}
    for plan in plans:
        verdict = NOT_TRIED if time.time() > deadline else objection(plan)
        verdicts[verdict or "timed"] += 1
        if verdict is None:
            times[plan] = rough_time_of(plan)
    best = min(sorted(times, key=times.__getitem__)[:_FINALISTS], key=time_of, default=current)
    before, after = zip(*((time_of(current), time_of(best)) for _ in range(3)), strict=True)
    noise = max(max(before) - min(before), max(after) - min(after), _LEAST_GAIN * min(before))
    if best != current and min(before) - min(after) > noise:
        return Outcome(best, min(before), min(after), verdicts)
    return Outcome(current, min(before), min(before), verdicts)
