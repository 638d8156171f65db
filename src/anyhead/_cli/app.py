"""The `anyhead` command."""

import typer

from anyhead._cli.bench import bench
from anyhead._cli.check import check
from anyhead._cli.demo import demo
from anyhead._cli.explain import explain
from anyhead._cli.tune import tune

app = typer.Typer(
    help="Fused attention kernels for PyTorch at any head size.",
    no_args_is_help=True,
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
    app(prog_name="anyhead")
