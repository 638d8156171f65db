"""What the caller asks of all the calls within a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

import torch

from anyhead._api.dispatch.scopes import Block, settings
from anyhead._planning.planner import FAMILIES

MODE_SCHEMA = "str? family, bool batch_invariant"


class Mode(NamedTuple):
    family: str | None = None
    batch_invariant: bool = False
    spare_processors: int = 0  # that persistent kernels leave to others, such as those of a transfer
    differentiates_twice: bool = False  # with PyTorch's operations, for the override


_USUAL = Mode()
_of_op: ContextVar[Mode | None] = ContextVar("anyhead_mode", default=None)


def untraced_mode() -> Mode:
    return _of_op.get() or (Mode(**asked) if (asked := settings()) else _USUAL)


class _Guarded(ModuleType):
    """torch.compile cannot trace the look-up. A module's attribute it reads untraced, and guards on."""

    mode = property(lambda _: untraced_mode())


_guarded = _Guarded(f"{__name__}._guarded")


def current_mode() -> Mode:
    return _guarded.mode if torch.compiler.is_dynamo_compiling() else untraced_mode()


def mode_for_graph() -> tuple[str | None, bool]:
    """What an op is told. Other tracers than torch.compile's would keep it after it has ended."""
    mode = current_mode() if torch.compiler.is_dynamo_compiling() else _USUAL
    return mode.family, mode.batch_invariant


def mode_of_op(family: str | None, batch_invariant: bool) -> Mode:
    """What it was told, and what holds as it runs."""
    now = current_mode()
    return Mode(family or now.family, batch_invariant or now.batch_invariant, *now[2:])


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    """For an op's own work, which is never suspended. It takes the place of the caller's blocks."""
    token = _of_op.set(mode)
    try:
        yield
    finally:
        _of_op.reset(token)


def use_kernel(family: str) -> Block:
    """The calls within the block run on `family`, or raise with the reason it cannot serve."""
    if family not in FAMILIES:
        raise ValueError(f"use_kernel({family!r}) names no family; use one of {', '.join(FAMILIES)}")
    return Block(family=family)


def batch_invariant() -> Block:
    """The calls within the block give a sequence the same bits alone and in any batch.

    That is slower: all lengths get the same tile, and no sequence's keys are split over processors.
    """
    return Block(batch_invariant=True)
