"""What the caller asks of all the calls within a `with` block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from anyhead._planning.planner import FAMILIES

MODE_SCHEMA = "str? family, bool batch_invariant"


class Mode(NamedTuple):
    family: str | None = None
    batch_invariant: bool = False


class _Thread(threading.local):  # torch.compile can guard on this, but not on a ContextVar
    def __init__(self) -> None:
        self.mode = Mode()


_thread = _Thread()


def current_mode() -> Mode:
    return _thread.mode


def mode_for_graph() -> Mode:
    """What an op is told. Other tracers than torch.compile's would keep it after it has ended."""
    return current_mode() if torch.compiler.is_dynamo_compiling() else Mode()


def mode_of_op(family: str | None, batch_invariant: bool) -> Mode:
    """What it was told, and what holds as it runs."""
    return Mode(family or current_mode().family, batch_invariant or current_mode().batch_invariant)


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    before, _thread.mode = _thread.mode, mode
    try:
        yield
    finally:
        _thread.mode = before


@contextmanager
def use_kernel(family: str) -> Iterator[None]:
    """Within the block, this thread's calls run on `family`, or raise with the reason it cannot serve."""
    if family not in FAMILIES:
        raise ValueError(f"use_kernel({family!r}) names no family; use one of {', '.join(FAMILIES)}")
    with in_mode(current_mode()._replace(family=family)):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Within the block, this thread's calls give a sequence the same bits alone and in any batch.

    That is slower: all lengths get the same tile, and no sequence's keys are split over processors.
    """
    with in_mode(current_mode()._replace(batch_invariant=True)):
        yield
