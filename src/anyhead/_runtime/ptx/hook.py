"""Changes a kernel's PTX on its way from Triton to the assembler."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from threading import Lock, get_ident
from typing import Any

import triton

from anyhead._runtime.compiler import Options

Rewriters = tuple[Callable[[str], str], ...]
_ONE_HOOK_AT_A_TIME = Lock()


def with_rewriters(source: Any, rewriters: Rewriters) -> Options:
    """A launch's options. Triton's disk cache cannot see rewriters, so their text joins the hash."""

    class Rewritten(source):
        def hash(self) -> str:
            return f"{_hash_of(rewriters)}-{super().hash()}"

    return ("source", Rewritten), ("within", partial(rewriting, rewriters))


def rewritten(ptx: str, rewriters: Rewriters) -> str:
    return reduce(lambda code, rewriter: rewriter(code), rewriters, ptx)


@contextmanager
def rewriting(rewriters: Rewriters) -> Iterator[None]:
    """Triton has one hook for all threads. What other threads compile meanwhile stays as it is."""
    with _ONE_HOOK_AT_A_TIME:
        owner, earlier = get_ident(), triton.knobs.runtime.add_stages_inspection_hook

        def hook(*arguments: Any) -> Any:
            """With no arguments, Triton asks for an addition to its cache's key, and for the hash of that."""
            if arguments and get_ident() == owner:
                usual = arguments[1]["ptx"]
                arguments[1]["ptx"] = lambda *given: rewritten(usual(*given), rewriters)
            return earlier(*arguments) if earlier else ("", "")

        triton.knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            triton.knobs.runtime.add_stages_inspection_hook = earlier


@cache
def _hash_of(rewriters: Rewriters) -> str:
    modules = (__name__, *(rewriter.__module__ for rewriter in rewriters))
    text = "".join(inspect.getsource(sys.modules[name]) for name in modules)
    return hashlib.sha256(text.encode()).hexdigest()
