"""Rows for a GPU that is not at hand."""

import torch

from anyhead._planning import planner
from anyhead._planning.tables import table
from anyhead._planning.tables.rows import TuningRow
from anyhead._spec.problem import describe
from anyhead._spec.target import TARGETS, Gpu
from anyhead._tools.bench.inputs import meta_call
from anyhead._tools.bench.rows import Row

_MEASURED_ON = TARGETS["sm_90"]


def derived_row(row: Row, dtype: torch.dtype, target: Gpu, family: str | None) -> TuningRow | None:
    """The measured row for the same call and family, shrunk to the target's shared memory."""
    assert isinstance(_MEASURED_ON, Gpu)
    problem = describe(meta_call(row, dtype))
    plan = planner.plan(problem, target, family)
    if plan.kernel != "fwd_portable":  # only that kernel has measured rows
        return None
    for measured in table.read(table.SHIPPED, _MEASURED_ON):
        if measured.serves(plan.family, plan.key):
            config = planner.replanned(plan, problem, target, measured.config).config
            assert config is not None
            return TuningRow(plan.family, dict(plan.key), config, "derived", measured.card)
    return None
