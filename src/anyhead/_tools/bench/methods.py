"""How each kind of row is measured."""

from collections.abc import Callable

from anyhead._tools.bench.engine import measure_mixed, measure_step
from anyhead._tools.bench.measure import Measurement
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.training import measure_training


def own_method(row: Row) -> Callable[..., Measurement] | None:
    """Of a row that is more than one call of `attention`."""
    if row.backward:
        return measure_training
    return measure_step if row.writes else measure_mixed if row.prompt else None
