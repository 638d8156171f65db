"""`anyhead bench`."""

from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from anyhead._api.dispatch.modes import batch_invariant
from anyhead._spec.target import best_device
from anyhead._tools.bench import report
from anyhead._tools.bench.accuracy import WrongResult
from anyhead._tools.bench.eager import EAGER_ROWS, EagerRow, measure_eager
from anyhead._tools.bench.measure import measure
from anyhead._tools.bench.methods import own_method
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import device_name
from anyhead._tools.cli.shapes import Family, Precision, forcing, takes_shapes
from anyhead._tools.cli.terminal import console, fail, print_table, with_progress


@partial(takes_shapes, by_name_only=EAGER_ROWS)
def bench(
    rows: list[Row | EagerRow],
    dtype: Annotated[Precision | None, Option(help="By default fp16, or fp32 on a CPU.")] = None,
    family: Family = None,
    against_untuned: Annotated[
        bool, Option("--against-untuned", help="The peer is anyhead without its tuning tables.")
    ] = False,
    against_invariant: Annotated[
        bool, Option("--against-invariant", help="The peer is anyhead under batch_invariant().")
    ] = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the results here.")] = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Save a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Time anyhead beside each of PyTorch's attention kernels.

    The groups `models` and `host` run only when named. They time whole models and single calls eagerly.
    """
    _check_outputs(json, chart)
    if against_untuned and against_invariant:
        fail("--against-untuned and --against-invariant each name the peer; leave one of them out")
    against = "untuned" if against_untuned else "invariant" if against_invariant else None
    _check_rows(rows, against)
    device = best_device()
    precision = dtype or (Precision.fp32 if device.type == "cpu" else Precision.fp16)
    if device.type == "cpu":
        console.print("No GPU found: timing small shapes on the CPU. This says nothing of the GPU kernels.")
    kernels, eager = [], []
    with forcing(family):
        for row in with_progress(rows, "Measuring"):
            try:
                if isinstance(row, EagerRow):
                    eager.append(measure_eager(row, precision.dtype, device))
                else:
                    shape = row.shrunk() if device.type == "cpu" else row
                    method = own_method(row) or partial(measure, against=against)
                    with batch_invariant() if row.invariant else nullcontext():
                        kernels.append(method(shape, precision.dtype, device))
            except WrongResult as wrong:
                fail(f"{row.name}: {wrong}")
    console.print(f"{device_name(device)}, {precision}. Every result was checked before it was timed.")
    if kernels:
        print_table(report.table(kernels))
    if eager:
        print_table(report.eager_table(eager))
    if json:
        report.save_json(json, kernels, eager, device_name(device), precision)
    if chart:
        report.save_chart(chart, kernels, eager, device_name(device), precision)


def _check_rows(rows: list[Row | EagerRow], against: str | None) -> None:
    for row in rows:
        if against and (isinstance(row, EagerRow) or own_method(row)):
            fail(f"--against-{against} times forward kernels alone, and {row.name} is more; name other rows")
        if row.group == "models" and not find_spec("transformers"):
            fail(f"{row.name} needs transformers; install anyhead with its 'transformers' extra")


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    for flag, path in (("--json", json), ("--chart", chart)):
        if path and not path.parent.is_dir():
            fail(f"{flag} {path}: the folder {path.parent} does not exist; create it")
    if json and chart and json.resolve() == chart.resolve():
        fail(f"--json and --chart both name {json}; give each a file of its own")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        fail(f"--chart {chart}: end the name with .png, .svg or .pdf")
    if chart and not find_spec("matplotlib"):
        fail("--chart needs matplotlib; install anyhead with its 'chart' extra")
