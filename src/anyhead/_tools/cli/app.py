"""The `anyhead` command."""

import sys
from typing import Any

import typer

from anyhead._tools.cli.bench import bench
from anyhead._tools.cli.check import check
from anyhead._tools.cli.demo import demo
from anyhead._tools.cli.explain import explain
from anyhead._tools.cli.terminal import complain
from anyhead._tools.cli.tune import tune

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it

app = typer.Typer(
    help="Fused attention kernels for PyTorch at any head size.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(bench)
app.command()(explain)
app.command()(tune)
app.command()(check)


def main() -> None:
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="anyhead", standalone_mode=False)
    except _UsageError as mistake:
        command = mistake.ctx.command_path if mistake.ctx else "anyhead"
        complain(f"{mistake.format_message().rstrip('.')}; see {command} --help")
        status = 2
    sys.exit(status)
