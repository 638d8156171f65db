"""A first call says in a terminal what it compiles."""

import io
import sys
import threading

import pytest

from anyhead._runtime import notice


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_only_a_slow_compile_in_a_terminal_is_named(is_terminal, is_slow, monkeypatch):
    def timer(*arguments):
        timers.append(threading.Timer(*arguments))
        return timers[0]

    timers, stream = [], type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(notice, "Timer", timer)
    monkeypatch.setattr(notice, "_PATIENCE", 0 if is_slow else 1000)
    with notice.compiling("fwd_sm90 for head size 72"):
        if is_slow and timers[0].ident:
            timers[0].join()
    if timers[0].ident:
        timers[0].join()
    assert ("compiling fwd_sm90 for head size 72" in stream.getvalue()) == (is_terminal and is_slow)
