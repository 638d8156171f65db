"""`anyhead tune`."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from anyhead._api.dispatch.forward import target_for
from anyhead._planning import planner
from anyhead._planning.tables import table
from anyhead._spec.plan import in_words
from anyhead._spec.target import Gpu, best_device, target_named
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import device_name
from anyhead._tools.cli.shapes import Family, Precision, forcing, takes_shapes
from anyhead._tools.cli.terminal import as_text, console, fail, with_progress
from anyhead._tools.tuning.compiling import compile_candidates
from anyhead._tools.tuning.derive import derived_row
from anyhead._tools.tuning.search import search

_COMPILING_SHARE = 0.7  # of the time


@takes_shapes
def tune(
    rows: list[Row],
    dtype: Precision = Precision.fp16,
    family: Family = None,
    seconds: Annotated[float, Option(min=1, help="The time budget, shared among the shapes.")] = 900,
    folder: Annotated[Path | None, Option(file_okay=False, help="By default your cache folder.")] = None,
    derive_for: Annotated[
        str | None, Option(help="Measure nothing: fit measured rows to this target.")
    ] = None,
) -> None:
    """Search for faster configs on this GPU, and save them where the planner finds them."""
    if all(row.backward for row in rows):
        fail("these rows time the backward pass, which has no tuning tables; name other rows")
    rows, folder = [row for row in rows if not row.backward], folder or table.user_folder()
    target = target_named(derive_for) if derive_for else target_for(best_device())
    if not isinstance(target, Gpu):
        fail("tuning needs a GPU, and none was found; the cpu family has nothing to tune")
    folder.mkdir(parents=True, exist_ok=True)
    table.read(folder, target)  # a damaged table is reported before any work, and never overwritten
    with forcing(family):
        if derive_for:
            _derive(rows, dtype.dtype, target, family, folder)
        else:
            _measure(rows, dtype.dtype, target, folder, seconds)
    console.print(f"The table is {as_text(table.path_in(folder, target))}")


def _measure(rows: list[Row], dtype: torch.dtype, target: Gpu, folder: Path, seconds: float) -> None:
    device, start = best_device(), time.time()
    entrants = compile_candidates(
        rows, dtype, target, start + seconds * _COMPILING_SHARE, partial(with_progress, doing="Compiling")
    )
    for done, row in enumerate(with_progress(rows, "Timing")):
        share = (start + seconds - time.time()) / (len(rows) - done)
        if share <= 0:
            console.print(f"{row.name}: not tuned, since the time is up")
            continue
        found = search(row, dtype, device, target, entrants[row], time.time() + share)
        plan, won = found.plan, found.after_us < found.before_us
        assert plan.config is not None
        if found.verdicts["timed"]:
            table.add(folder, target, table.row_for(plan, "measured", device_name(device)))
            planner.reread_tables()
        change = (
            f"{found.before_us:.1f} → {found.after_us:.1f} µs" if won else f"kept {found.before_us:.1f} µs"
        )
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in found.verdicts.items())
        console.print(f"{row.name}: {plan.family}, {change} with {in_words(plan.config)} ({verdicts})")


def _derive(rows: list[Row], dtype: torch.dtype, target: Gpu, family: str | None, folder: Path) -> None:
    for row in rows:
        if new := derived_row(row, dtype, target, family):
            table.add(folder, target, new)
        console.print(f"{row.name}: {in_words(new.config) if new else 'no measured row to derive it from'}")
    planner.reread_tables()
