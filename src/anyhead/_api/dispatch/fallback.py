"""Gluon is experimental. If a release of Triton breaks it, the kernels in plain Triton take over."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from threading import Lock
from typing import Any, TypeVar

from anyhead._runtime.releases import CompilerError
from anyhead._spec.plan import BackwardPlan, Plan
from anyhead._spec.target import Nvidia, Target

AnyPlan = TypeVar("AnyPlan", Plan, BackwardPlan)
Result = TypeVar("Result")
_without_gluon: dict[Target, Nvidia] = {}  # the targets for which it has failed
_ONE_WARNING = Lock()


def as_it_stands(target: Target) -> Target:
    return _without_gluon.get(target, target)


def with_fallback(
    run: Callable[[AnyPlan], Result], plan_on: Callable[[Any], AnyPlan], target: Target
) -> Result:
    """`run` must change nothing if it fails. Gluon is given up only where the call works without it."""
    plan = plan_on(target)
    try:
        return run(plan)
    except (ImportError, CompilerError) as failure:
        if not (plan.needs_gluon and isinstance(target, Nvidia)):
            raise
        plain = replace(target, runs_gluon=False)
        result = run(plan_on(plain))
        _give_up(target, plain, failure)
        return result


def _give_up(target: Nvidia, plain: Nvidia, failure: Exception) -> None:
    with _ONE_WARNING:
        is_first, _without_gluon[target] = not _without_gluon, plain
    if is_first:
        warnings.warn(
            f"anyhead's Gluon kernels fail, so slower kernels take their place: {failure}; "
            "upgrade anyhead, or install a release of Triton that it was tested with",
            RuntimeWarning,
            stacklevel=2,
        )
