"""The configs worth trying, the likeliest first."""

from anyhead._planning import planner, registry
from anyhead._planning.entries import SAFE_RULE
from anyhead._spec.plan import Config, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def candidates(plan: Plan, problem: Problem, target: Gpu) -> list[Plan]:
    """The rivals of a plan. One that the planner would have to shrink is left out."""

    def changes(config: Config) -> int:
        return sum(value != getattr(plan.config, name) for name, value in vars(config).items())

    configs = sorted(registry.kernel_of(plan).candidates(plan, problem), key=changes)
    rivals = ((planner.replanned(plan, problem, target, config), config) for config in configs)
    own = [rival for rival, config in rivals if rival.config == config != plan.config]
    usual = registry.kernel_for(plan.family, problem, target)
    if usual is registry.kernel_of(plan):
        return own
    # A row has taken the call from its usual kernel, which may win it back.
    default = usual.plan(problem, target, plan.reason, lambda key, safe: (safe, SAFE_RULE))
    return [default, *candidates(default, problem, target), *own]
