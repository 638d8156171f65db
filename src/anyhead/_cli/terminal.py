"""What the commands share."""

from typing import NoReturn

import torch
import typer
from rich.console import Console

# File and model names are printed as they are, never read as markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def fail(message: object) -> NoReturn:
    errors.print("anyhead: " + " ".join(str(message).split()))
    raise typer.Exit(1)


def best_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
