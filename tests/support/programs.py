"""Runs the examples and the command line within this process."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from typer.testing import CliRunner

from anyhead._tools.cli.app import app

ROOT = Path(__file__).parents[2]


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
