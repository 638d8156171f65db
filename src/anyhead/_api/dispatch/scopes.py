"""Settings that hold for the code within a `with` block, and for no code that runs while it is suspended.

A context variable keeps threads and tasks apart. A generator shares its consumer's context, and may be
resumed in another, so its blocks are kept by its frame, and hold while that frame is on the stack.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing
from contextvars import ContextVar, Token
from dataclasses import dataclass
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Their fixtures and hooks are generators that yield to the code that the block is meant for.
_TEST_RUNNERS = ("_pytest", "pluggy", "pytest_asyncio")


@dataclass(eq=False)
class _Entry:
    settings: dict[str, Any]
    generator: FrameType | None
    task: FrameType | None  # the outermost coroutine that awaited the generator
    token: "Token[tuple[_Entry, ...]] | None" = None


_in_context: ContextVar[tuple[_Entry, ...]] = ContextVar("anyhead_blocks", default=())
_in_generators: dict[FrameType, list[_Entry]] = {}


def settings() -> dict[str, Any]:
    """Those that hold for the caller. An inner block wins."""
    entries = _in_context.get()
    found: dict[str, Any] = {}
    for entry in _on_this_stack(entries) if _in_generators else entries:
        found |= entry.settings
    return found


def _on_this_stack(inherited: tuple[_Entry, ...]) -> list[_Entry]:
    stack = _callers()
    # An asynchronous generator's block also holds for the tasks that it starts.
    entries = [entry for entry in inherited if entry.task not in stack] if inherited else []
    for frame in filter(_in_generators.__contains__, reversed(stack)):
        entries += _in_generators[frame]
    return entries


def _callers() -> list[FrameType]:
    """The innermost first."""
    frames: list[FrameType] = []
    frame = sys._getframe(2)  # a frame that held itself would keep its callers' tensors until a collection
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def _owners() -> tuple[FrameType | None, FrameType | None]:
    """The innermost generator that could be suspended within the block, and the task that awaits it."""
    generator = task = None
    for frame in _callers():
        flags = frame.f_code.co_flags
        if task and not flags & (_AWAITS | _YIELDS):  # the event loop
            break
        if _lends_its_block(frame):
            generator = None
        elif flags & _YIELDS:
            generator = generator or (None if frame.f_code.co_name == "<genexpr>" else frame)
        elif generator and not flags & _AWAITS:
            break
        task = frame if flags & _AWAITS else task
    return generator, task if generator else None


def _lends_its_block(resumer: FrameType) -> bool:
    """Whether the generator that this frame resumes is a context manager, or a fixture."""
    package = resumer.f_globals.get("__name__", "").partition(".")[0]
    return resumer.f_code.co_name in ("__enter__", "__aenter__") or package in _TEST_RUNNERS


class Block(AbstractContextManager[None]):
    """Also a decorator: of a function, a coroutine function, or either kind of generator function."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._entry: _Entry | None = None

    def __enter__(self) -> None:
        if self._entry is not None:
            raise RuntimeError(f"this block for {self._settings} is open already; make one for each `with`")
        self._entry = entry = _Entry(self._settings, *_owners())
        if entry.generator is not None:
            _in_generators.setdefault(entry.generator, []).append(entry)
        if entry.generator is None or entry.task is not None:
            entry.token = _in_context.set((*(x for x in _in_context.get() if x.settings), entry))

    def __exit__(self, *exception: object) -> None:
        entry, self._entry = self._entry, None
        if entry is None:
            return
        if entry.generator is not None:
            _in_generators[entry.generator].remove(entry)
            if not _in_generators[entry.generator]:
                del _in_generators[entry.generator]
            entry.settings, entry.generator, entry.task = {}, None, None
        if entry.token is not None:
            others = tuple(x for x in _in_context.get() if x is not entry)
            try:
                _in_context.reset(entry.token)
                _in_context.set(others)  # blocks may end in any order
            except ValueError:  # it began in another context, which cannot be changed from here
                entry.settings = {}
            entry.token = None

    def __call__(self, function: Function) -> Function:
        def call(*arguments: Any, **options: Any) -> Any:
            with Block(**self._settings):
                return function(*arguments, **options)

        async def coroutine(*arguments: Any, **options: Any) -> Any:
            with Block(**self._settings):
                return await function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Any:
            with Block(**self._settings):
                return (yield from function(*arguments, **options))

        async def asynchronous_generator(*arguments: Any, **options: Any) -> Any:
            with Block(**self._settings):
                async with aclosing(function(*arguments, **options)) as inner:
                    step = inner.asend(None)
                    while True:
                        try:
                            value = await step
                        except StopAsyncIteration:
                            return
                        try:
                            step = inner.asend((yield value))
                        except Exception as thrown:
                            step = inner.athrow(thrown)

        kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
            inspect.iscoroutinefunction: coroutine,
            inspect.isgeneratorfunction: generator,
            inspect.isasyncgenfunction: asynchronous_generator,
        }
        wrapper = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(function)), call)
        return cast(Function, wraps(function)(wrapper))
