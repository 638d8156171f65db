"""The `anyhead` command."""

import typer

from anyhead._cli.bench import bench
from anyhead._cli.demo import demo

app = typer.Typer(
    help="Fused attention kernels for PyTorch at any head size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(bench)


def main() -> None:
    app(prog_name="anyhead")
