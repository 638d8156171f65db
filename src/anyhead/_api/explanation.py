"""Says which kernel a call would run, and why."""

from typing import Any

from torch import Tensor

from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.dispatch.forward import plan_for
from anyhead._api.entry import autocast, widened
from anyhead._api.mods.tracing import with_mods_traced
from anyhead._api.quantized import Quantized
from anyhead._api.scales import with_scale_in_q
from anyhead._spec.call import Call
from anyhead._spec.options import from_keywords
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
    q: Tensor | Quantized,
    k: KeysOrValues,
    v: KeysOrValues,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    target: str | None = None,
    **options: Any,
) -> Explanation:
    """The plan that `attention` would run with these arguments, or with `cu_seqlens_q`, `varlen_attention`.

    With meta tensors and a `target` such as "sm_90" or "gfx942", it needs no GPU.
    """
    call = call_of(q, k, v, True, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)
    return Explanation(plan_for(call, None if target is None else target_named(target)))


def call_of(
    q: Tensor | Quantized, k: KeysOrValues, v: KeysOrValues, reads_lengths: bool, **keywords: Any
) -> Call:
    """What the kernels would be given."""
    options = from_keywords(**keywords)
    queries, k, v = autocast(widened(q, options.out), k, v)
    queries, options = with_scale_in_q(queries, with_mods_traced(queries, k, options))
    return checked_call(queries, k, v, options, reads_lengths)
