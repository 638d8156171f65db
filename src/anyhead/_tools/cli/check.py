"""`anyhead check`."""

import torch
from rich import box
from rich.table import Table

import anyhead
from anyhead._planning import planner
from anyhead._spec.problem import describe
from anyhead._spec.target import best_device, target_of
from anyhead._tools.bench.inputs import make_inputs
from anyhead._tools.bench.report import versions
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import device_name
from anyhead._tools.cli.terminal import console, fail, print_table, with_progress

_CASES = [
    (Row("head size 72", "check", 2, 4, 4, 333, 333, 72, 72), torch.float16),
    (Row("head size 40, causal, bf16", "check", 1, 4, 2, 200, 333, 40, 40, causal=True), torch.bfloat16),
    (Row("decode from q8_0", "check", 1, 8, 2, 1, 2000, 128, 128, "q8_0"), torch.float16),
    (
        Row("latent, selected keys", "check", 1, 20, 1, 2, 900, 576, 512, v_in_k=True, top_k=100),
        torch.float16,
    ),
]


def check() -> None:
    """Print the versions and the device, and test each kernel family there against float64."""
    gpu, cpu = best_device(), torch.device("cpu")
    console.print(", ".join(f"{name} {version}" for name, version in versions(gpu.type == "cuda").items()))
    console.print(f"{device_name(gpu)} ({target_of(gpu).name})" if gpu != cpu else "No GPU found")
    table, failures = Table("family", "case", "result", box=box.SIMPLE_HEAD, pad_edge=False), 0
    for family in with_progress(planner.FAMILIES, "Checking"):
        for row, dtype in _CASES:
            failed, result = _outcome(family, row, dtype, cpu if family == "cpu" else gpu)
            failures += failed
            table.add_row(family, row.name, result)
    print_table(table)
    if failures:
        fail(f"{failures} checks failed; please report this output")
    console.print("Every family that can run here is right.")


def _outcome(family: str, row: Row, dtype: torch.dtype, device: torch.device) -> tuple[bool, str]:
    inputs = make_inputs(row, dtype, device)
    if objection := planner.refusal(family, describe(inputs.calls()[0]), target_of(device)):
        return False, f"skipped: {objection}"
    try:
        with anyhead.use_kernel(family):
            out = inputs.attend(*inputs.stored[0])
    except Exception as problem:  # a compiler on an untested card can fail in any way; the rest still runs
        return True, f"FAILED: {type(problem).__name__}: {str(problem).strip()[-200:]}"
    exact = inputs.exact()
    error = exact.error_of(out)
    return not error <= exact.limit, f"{'ok' if error <= exact.limit else 'FAILED'}, error {error:.1e}"
