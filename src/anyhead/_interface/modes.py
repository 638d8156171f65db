"""What the caller asks of all the calls within a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from anyhead._planning.planner import FAMILIES


class Mode(NamedTuple):
    family: str | None = None
    batch_invariant: bool = False


_USUAL = Mode()
_mode = ContextVar("anyhead_mode", default=_USUAL)
current_mode = _mode.get


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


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
