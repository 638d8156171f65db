"""What a kernel's planning module tells the registry."""

from collections.abc import Callable
from dataclasses import dataclass

from anyhead._planning.tables.keys import KeyReader, When
from anyhead._spec.plan import BackwardPlan, Config, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

# From a table's key and the kernel's own choice, the config to use and where it came from.
Pick = Callable[[TableKey, Config], tuple[Config, str]]
Objection = Callable[[Problem, Gpu], str | None]
SAFE_RULE = "the safe rule"


@dataclass(frozen=True)
class TableFormat:
    """A kernel's rows in a tuning table."""

    family: str  # as a row names it
    config: type[Config]
    legal: dict[str, tuple[int, ...]]  # the values of each of the config's fields
    key: dict[str, KeyReader]  # what a row's `when` may hold
    runs_on: Callable[[Gpu], bool]
    check: Callable[[When], None] = lambda when: None  # raises `NeverMatches` for values that never meet


@dataclass(frozen=True)
class ForwardKernel:
    """A family stands for the first of its kernels in the registry that `claims` the problem."""

    name: str  # its folder in `_kernels`
    family: str
    plan: Callable[[Problem, Gpu, str, Pick], Plan]  # the string is the plan's reason
    claims: Callable[[Problem, Gpu], bool] = lambda problem, target: True
    refusal: Objection = lambda problem, target: None  # why it cannot serve
    drawback: Objection = lambda problem, target: None  # why a later family is faster
    merit: str = ""  # why it runs, where no earlier family had an objection
    candidates: Callable[[Plan, Problem], list[Config]] = lambda plan, problem: []  # for the tuner
    table: TableFormat | None = None
    # Without a row of its own, it gives way to the user's row for the portable kernel.
    is_default: bool = False


@dataclass(frozen=True)
class BackwardKernel:
    """The first in the registry that `claims` a problem runs it. Both functions take the forced family."""

    name: str
    plan: Callable[[Problem, Gpu, str | None], BackwardPlan]
    claims: Callable[[Problem, Gpu, str | None], bool] = lambda problem, target, forced: True
