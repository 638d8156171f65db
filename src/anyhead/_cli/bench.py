"""`anyhead bench`."""

from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

import anyhead
from anyhead._bench import report
from anyhead._bench.measure import measure
from anyhead._bench.rows import Row
from anyhead._bench.timing import device_name
from anyhead._cli.shapes import Family, Precision, takes_shapes
from anyhead._cli.terminal import best_device, console, fail, print_table, with_progress


@takes_shapes
def bench(
    rows: list[Row],
    dtype: Annotated[Precision | None, Option(help="By default fp16, or fp32 on a CPU.")] = None,
    family: Family = None,
    against_untuned: Annotated[
        bool, Option("--against-untuned", help="The peer is anyhead without its tuning tables.")
    ] = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the results here.")] = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Save a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Time anyhead beside each of PyTorch's attention kernels."""
    _check_outputs(json, chart)
    device, precision = best_device(), dtype or Precision.fp16
    if device.type == "cpu":
        console.print("No GPU found: timing small shapes on the CPU. This says nothing of the GPU kernels.")
        rows, precision = [row.shrunk() for row in rows], dtype or Precision.fp32
    with anyhead.use_kernel(family) if family else nullcontext():
        measurements = [
            measure(row, precision.dtype, device, against_untuned) for row in with_progress(rows, "Measuring")
        ]
    console.print(f"{device_name(device)}, {precision}. Every result was checked against float64.")
    print_table(report.table(measurements))
    if json:
        report.save_json(json, measurements, device_name(device), precision)
    if chart:
        report.save_chart(chart, measurements, device_name(device), precision)


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    for flag, path in (("--json", json), ("--chart", chart)):
        if path and not path.parent.is_dir():
            fail(f"{flag} {path}: the folder {path.parent} does not exist; create it")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        fail(f"--chart {chart}: end the name with .png, .svg or .pdf")
    if chart and not find_spec("matplotlib"):
        fail("--chart needs matplotlib; install anyhead with its 'chart' extra")
