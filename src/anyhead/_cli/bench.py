"""`anyhead bench`."""

from contextlib import nullcontext
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from rich.progress import track
from typer import Argument, Option

import anyhead
from anyhead._bench import report
from anyhead._bench.measure import WrongResult, measure
from anyhead._bench.rows import Row, scoreboard
from anyhead._bench.timing import device_name
from anyhead._cli.terminal import best_device, console, errors, fail
from anyhead._interface.quantized import format_named


class Precision(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"


_DTYPES = {Precision.fp16: torch.float16, Precision.bf16: torch.bfloat16, Precision.fp32: torch.float32}


def bench(
    rows: Annotated[list[str] | None, Argument(help="Scoreboard rows or groups; by default all.")] = None,
    head_dim: Annotated[int | None, Option(min=1, help="Measure one shape with this head size.")] = None,
    v_dim: Annotated[int | None, Option(min=1, help="By default the head size.")] = None,
    batch: Annotated[int | None, Option(min=1, help="By default 1.")] = None,
    q_heads: Annotated[int | None, Option(min=1, help="By default 16.")] = None,
    kv_heads: Annotated[int | None, Option(min=1, help="By default the query heads.")] = None,
    q_len: Annotated[int | None, Option(min=1, help="By default 4096, or 256 on a CPU.")] = None,
    kv_len: Annotated[int | None, Option(min=1, help="By default the query length.")] = None,
    kv_format: Annotated[str | None, Option(help="Such as q8_0; by default the dtype.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Keys that each query selects.")] = None,
    causal: Annotated[bool, Option("--causal")] = False,
    v_in_k: Annotated[bool, Option("--v-in-k", help="V is the leading columns of K.")] = False,
    dtype: Annotated[Precision | None, Option(help="By default fp16, or fp32 on a CPU.")] = None,
    family: Annotated[str | None, Option(help="Force a kernel family.")] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the results here.")] = None,
    chart: Annotated[
        Path | None, Option(dir_okay=False, help="Save a chart here: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time anyhead beside each of PyTorch's attention kernels."""
    device = best_device()
    on_cpu = device.type == "cpu"
    precision = dtype or (Precision.fp32 if on_cpu else Precision.fp16)
    flags = {
        "head_dim": head_dim, "v_dim": v_dim, "batch": batch, "q_heads": q_heads, "kv_heads": kv_heads,
        "q_len": q_len, "kv_len": kv_len, "kv_format": kv_format, "top_k": top_k,
        "causal": causal, "v_in_k": v_in_k,
    }  # fmt: skip
    shape = {name: value for name, value in flags.items() if value}
    if shape and rows:
        fail(f"give either rows ({', '.join(rows)}) or a shape by flags, not both")
    _check_outputs(json, chart)
    try:
        chosen = [_custom_row(shape, on_cpu)] if shape else _scoreboard_rows(rows or [], on_cpu)
        if on_cpu:
            console.print(
                "No GPU found: timing small shapes on the CPU. This says nothing of the GPU kernels."
            )
        progress = track(chosen, "Measuring", console=errors, transient=True, disable=not errors.is_terminal)
        with anyhead.use_kernel(family) if family else nullcontext():
            measurements = [measure(row, _DTYPES[precision], device) for row in progress]
        console.print(f"{device_name(device)}, {precision}. Every result was checked against float64.")
        wide = Console(width=console.width if console.is_terminal else 200, highlight=False)
        wide.print(report.table(measurements))
        if json:
            report.save_json(json, measurements, device_name(device), precision)
        if chart:
            report.save_chart(chart, measurements, device_name(device), precision)
    except (ValueError, WrongResult, OSError, torch.OutOfMemoryError) as problem:
        fail(problem)


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    for flag, path in (("--json", json), ("--chart", chart)):
        if path and not path.parent.is_dir():
            fail(f"{flag} {path}: the folder {path.parent} does not exist; create it")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        fail(f"--chart {chart}: end the name with .png, .svg or .pdf")
    if chart and not find_spec("matplotlib"):
        fail("--chart needs matplotlib; install anyhead with its 'chart' extra")


def _scoreboard_rows(names: list[str], on_cpu: bool) -> list[Row]:
    rows = scoreboard()
    known = dict.fromkeys([*(row.group for row in rows), *(row.name for row in rows)])
    for name in names:
        if name not in known:
            fail(f"{name!r} is no row or group; use one of {', '.join(known)}")
    return [row.shrunk() if on_cpu else row for row in rows if not names or {row.name, row.group} & {*names}]


def _custom_row(shape: dict[str, Any], on_cpu: bool) -> Row:
    if "head_dim" not in shape:
        fail(f"--{next(iter(shape)).replace('_', '-')} describes a shape, which also needs --head-dim")
    shape = {"batch": 1, "q_heads": 16, "q_len": 256 if on_cpu else 4096} | shape
    shape = {"v_dim": shape["head_dim"], "kv_heads": shape["q_heads"], "kv_len": shape["q_len"]} | shape
    row = Row(f"custom-d{shape['head_dim']}", "custom", **shape)
    format_named(row.kv_format)
    if row.top_k > row.kv_len:
        fail(f"--top-k {row.top_k} is more than the {row.kv_len} keys; lower it, or raise --kv-len")
    if row.v_in_k and row.v_dim > row.head_dim:
        fail(f"--v-dim {row.v_dim} is wider than K, which --v-in-k takes it from; use {row.head_dim} or less")
    return row
