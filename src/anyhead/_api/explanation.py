"""Says which kernel a call would run, and why."""

from typing import Any

from torch import Tensor

from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.dispatch.forward import plan_for
from anyhead._api.entry import autocast
from anyhead._api.scales import with_scale_in_q
from anyhead._spec.options import KEYWORDS, from_keywords
from anyhead._spec.plan import Plan, in_words
from anyhead._spec.target import target_named


class Explanation:
    """The part of a plan that programs may rely on. `config` and `reason` are text for reading."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.family, self.target, self.reason, self.splits = (
            plan.family,
            plan.target,
            plan.reason,
            plan.splits,
        )
        self.config = "" if plan.config is None else in_words(plan.config)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explanation) and self._plan == other._plan

    def __hash__(self) -> int:
        return hash(self._plan)

    def __repr__(self) -> str:
        return str(self._plan)


def explain(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, *, target: str | None = None, **options: Any
) -> Explanation:
    """The plan that `attention` would run with these arguments: its `family`, `config` and `reason`.

    With meta tensors and a `target` such as "sm_90" or "gfx942", it needs no GPU.
    """
    for name in options.keys() - KEYWORDS:
        raise TypeError(f"{name}={options[name]!r} is not an option; use one of {', '.join(KEYWORDS)}")
    q, k, v = autocast(q, k, v)
    q, scored = with_scale_in_q(q, from_keywords(**options))
    call = checked_call(q, k, v, scored)
    return Explanation(plan_for(call, None if target is None else target_named(target)))
