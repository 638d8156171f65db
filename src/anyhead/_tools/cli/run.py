"""`anyhead run`."""

import os
import shutil
import signal
import subprocess
import sys
from typing import Annotated

import typer

from anyhead._adapters.adoption.stand_ins import PACKAGES
from anyhead._adapters.adoption.start import FIRST_CORES, settings_for
from anyhead._tools.cli.terminal import fail

SETTINGS = {"allow_interspersed_args": False}  # all that follows the program is the program's


def run(
    program: Annotated[str, typer.Argument(help="A script, a module, or a command such as torchrun.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="The program is a module, as for python -m.")] = False,
    report: Annotated[bool, typer.Option("--report", help="End with a table of the calls.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(help=f"A package to leave as it is: {', '.join(PACKAGES)}.")
    ] = None,
) -> None:
    """Run an unedited program, and the Python processes that it starts, on anyhead."""
    try:
        environment = os.environ | settings_for(report, without or (), os.environ)
    except ValueError as mistake:
        raise typer.BadParameter(f"--{mistake}") from None
    command = [*([sys.executable, "-m", program] if is_module else _command_for(program)), *(arguments or ())]
    if sys.platform == "win32":  # it has no exec, and its console sends Ctrl-C to the program too
        process = subprocess.Popen(command, env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise typer.Exit(process.wait())
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    if FIRST_CORES:
        os.sched_setaffinity(0, FIRST_CORES)
    os.execve(command[0], command, environment)


def _command_for(program: str) -> list[str]:
    beside_python = os.path.dirname(sys.executable)  # for an environment that was not activated
    command = shutil.which(program, path=os.pathsep.join([beside_python, *os.get_exec_path()]))
    if command and not program.lower().endswith(".py") and not os.path.isdir(program):
        return [command]
    if not os.path.exists(program):
        fail(f"{program} is no file and no command; give a script's path, or -m and a module's name")
    return [sys.executable, program]
