"""The configs worth trying, the likeliest first."""

from anyhead._planning import planner, registry
from anyhead._spec.plan import Config, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def candidates(plan: Plan, problem: Problem, target: Gpu) -> list[Plan]:
    """The rivals of a plan. One that the planner would have to shrink is left out."""

    def changes(config: Config) -> int:
        return sum(value != getattr(plan.config, name) for name, value in vars(config).items())

    configs = sorted(registry.kernel_of(plan).candidates(plan, problem), key=changes)
    rivals = ((planner.replanned(plan, problem, target, config), config) for config in configs)
    return [rival for rival, config in rivals if rival.config == config != plan.config]
