"""Says in a terminal what is being compiled, since a first call otherwise seems to hang."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

_PATIENCE = 0.5  # seconds; a kernel on disk loads sooner


@contextmanager
def compiling(what: str) -> Iterator[None]:
    message = f"anyhead: compiling {what}; later runs find it on disk"
    timer = Timer(_PATIENCE, lambda: print(message, file=sys.stderr, flush=True))
    if sys.stderr is not None and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
