"""`anyhead explain`."""

from typing import Annotated

from typer import Option

from anyhead._bench.inputs import meta_call
from anyhead._bench.rows import Row
from anyhead._cli.shapes import Family, Precision, forcing, takes_shapes
from anyhead._cli.terminal import console
from anyhead._interface.dispatch import plan_for
from anyhead._spec.target import target_named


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
            plan = plan_for(meta_call(row, dtype.dtype), None if target is None else target_named(target))
            console.print(f"Shape   {row.name}, {dtype}\n{plan}\n")
