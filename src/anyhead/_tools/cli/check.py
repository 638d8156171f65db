"""`anyhead check`."""

import json
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from typer import Argument, Option

import anyhead
from anyhead._api.dispatch import forward
from anyhead._planning import planner
from anyhead._spec.problem import describe
from anyhead._spec.target import best_device
from anyhead._tools.bench.inputs import make_inputs, meta_call
from anyhead._tools.bench.measure import measure
from anyhead._tools.bench.methods import own_method
from anyhead._tools.bench.report import as_record, versions
from anyhead._tools.bench.rows import Row, scoreboard
from anyhead._tools.bench.timing import device_name
from anyhead._tools.cli.terminal import as_text, console, fail, print_table, with_progress

_CASES = [
    (Row("head size 72", "check", 2, 4, 4, 333, 333, 72, 72), torch.float16),
    (Row("head size 40, causal, bf16", "check", 1, 4, 2, 200, 333, 40, 40, causal=True), torch.bfloat16),
    (Row("decode from q8_0", "check", 1, 8, 2, 1, 2000, 128, 128, "q8_0"), torch.float16),
    (
        Row("latent, selected keys", "check", 1, 20, 1, 2, 900, 576, 512, v_in_k=True, top_k=100),
        torch.float16,
    ),
]
_TIMED = {"encoder-d40", "encoder-d72", "prefill-d128", "prefill-d256", "train-encoder-d72"}
_TIMED |= {"decode-d128", "decode-d128-q8", "mla-gqa20-q32"}
_REPORT = Path("anyhead-report.json")


class Outcome(NamedTuple):
    family: str
    case: str
    failed: bool
    result: str


def check(
    file: Annotated[
        Path | None, Argument(dir_okay=False, help=f"The report's, by default {_REPORT}.")
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Also time a few rows, and save everything for a bug report.")
    ] = False,
) -> None:
    """Print the versions and the device, and test each kernel family there against float64."""
    if file and not report:
        fail(f"the file {file} is for a report; add --report")
    if file and not file.parent.is_dir():
        fail(f"--report {file}: the folder {file.parent} does not exist; create it")
    gpu, cpu = best_device(), torch.device("cpu")
    console.print(", ".join(f"{name} {version}" for name, version in versions(gpu.type == "cuda").items()))
    console.print(f"{device_name(gpu)} ({forward.target_for(gpu).name})" if gpu != cpu else "No GPU found")
    outcomes = [
        Outcome(family, row.name, *_outcome(family, row, dtype, cpu if family == "cpu" else gpu))
        for family in with_progress(planner.FAMILIES, "Checking")
        for row, dtype in _CASES
    ]
    table = Table("family", "case", "result", box=box.SIMPLE_HEAD, pad_edge=False)
    for outcome in outcomes:
        table.add_row(outcome.family, outcome.case, outcome.result)
    print_table(table)
    failures = sum(outcome.failed for outcome in outcomes)
    if report:
        failures += _save_report(file or _REPORT, outcomes, gpu)
    if failures:
        fail(f"{failures} checks failed; please send {'the report' if report else 'the file from --report'}")
    console.print("Every family that can run here is right.")


def _failure(problem: Exception) -> str:
    return f"FAILED: {type(problem).__name__}: {str(problem).strip()[-200:]}"


def _outcome(family: str, row: Row, dtype: torch.dtype, device: torch.device) -> tuple[bool, str]:
    try:
        inputs = make_inputs(row, dtype, device)
        if objection := planner.refusal(family, describe(inputs.calls()[0]), forward.target_for(device)):
            return False, f"skipped: {objection}"
        with anyhead.use_kernel(family):
            out = inputs.attend(*inputs.stored[0])
        exact = inputs.exact()
        error = exact.error_of(out)
    except Exception as problem:  # a compiler on an untested card can fail in any way; the rest still runs
        return True, _failure(problem)
    return not error <= exact.limit, f"{'ok' if error <= exact.limit else 'FAILED'}, error {error:.1e}"


def _save_report(path: Path, outcomes: list[Outcome], device: torch.device) -> int:
    """Gives the count of the timed rows that failed."""
    rows = [row for row in scoreboard() if row.name in _TIMED]
    times = [_timed(row, device) for row in with_progress(rows, "Timing")]
    target, system = (
        forward.target_for(device),
        {"python": platform.python_version(), "system": platform.platform()},
    )
    document = {
        "versions": versions(device.type == "cuda")
        | system
        | {"cuda": torch.version.cuda or torch.version.hip},
        "device": device_name(device),
        "target": {"name": target.name} | asdict(target),
        "checks": [outcome._asdict() for outcome in outcomes],
        "times": times,
    }
    try:
        path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    except OSError as problem:
        fail(f"--report {path}: {problem.strerror}; name a file that can be written")
    console.print(f"The report is {as_text(path)}")
    return sum(time.get("failed", False) for time in times)


def _timed(row: Row, device: torch.device) -> dict[str, Any]:
    row, dtype = (row, torch.float16) if device.type == "cuda" else (row.shrunk(), torch.float32)
    method = own_method(row) or measure
    try:
        return as_record(method(row, dtype, device)) | {"plan": str(forward.plan_for(meta_call(row, dtype)))}
    except torch.OutOfMemoryError:
        return {"row": asdict(row), "result": "skipped: it needs more memory than the card has"}
    except Exception as problem:
        return {"row": asdict(row), "failed": True, "result": _failure(problem)}
