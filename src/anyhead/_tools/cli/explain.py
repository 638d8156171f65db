"""`anyhead explain`."""

from typing import Annotated

from typer import Option

from anyhead._api.dispatch import backward, forward
from anyhead._spec.target import Gpu, target_named
from anyhead._tools.bench.inputs import meta_call
from anyhead._tools.bench.rows import Row
from anyhead._tools.cli.shapes import Family, Precision, forcing, takes_shapes
from anyhead._tools.cli.terminal import console


@takes_shapes
def explain(
    rows: list[Row],
    target: Annotated[str | None, Option(help="Such as sm_75 or gfx942; by default this machine.")] = None,
    dtype: Precision = Precision.fp16,
    family: Family = None,
) -> None:
    """Print the kernel that a shape would run, and why. It needs no GPU."""
    with forcing(family):
        for row in rows:
            call = meta_call(row, dtype.dtype)
            processor = forward.target_for(call.q.device) if target is None else target_named(target)
            console.print(f"Shape   {row.name}, {dtype}\n{forward.plan_for(call, processor)}")
            if row.backward:
                plan = backward.plan_for(call, processor) if isinstance(processor, Gpu) else "on the CPU too"
                console.print(f"Backward {plan}")
            console.print()
