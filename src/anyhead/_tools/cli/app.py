"""The `anyhead` command."""

import sys
from typing import Annotated, Any

import typer

import anyhead
from anyhead._tools.cli.bench import bench
from anyhead._tools.cli.check import check
from anyhead._tools.cli.demo import demo
from anyhead._tools.cli.explain import explain
from anyhead._tools.cli.run import SETTINGS, run
from anyhead._tools.cli.terminal import complain
from anyhead._tools.cli.tune import tune

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it

app = typer.Typer(
    help="Fused attention kernels for PyTorch at any head size.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"anyhead {anyhead.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command(context_settings=SETTINGS)(run)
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
