"""What the commands share."""

from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

Item = TypeVar("Item")

# File and model names are printed as they are, never read as markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def as_text(name: object) -> str:
    """A terminal would obey the control characters in a file's name."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(name))


def complain(message: object) -> None:
    errors.print("anyhead: " + as_text(" ".join(str(message).split())))


def fail(message: object) -> NoReturn:
    complain(message)
    raise typer.Exit(1)


def with_progress(items: Sequence[Item], doing: str) -> Iterable[Item]:
    return track(items, doing, console=errors, transient=True, disable=not errors.is_terminal)


def print_table(table: Table) -> None:
    Console(width=console.width if console.is_terminal else 200, markup=False, highlight=False).print(table)
