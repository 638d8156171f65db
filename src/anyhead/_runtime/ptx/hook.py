"""Changes a kernel's PTX on its way from Triton to the assembler."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from threading import Lock, get_ident

from anyhead._runtime import compat
from anyhead._runtime.compiler import CompileOptions

Rewriters = tuple[Callable[[str], str], ...]
_ONE_HOOK_AT_A_TIME = Lock()


def with_rewriters(source: compat.SourceType, rewriters: Rewriters) -> CompileOptions:
    """A launch's options."""
    return ("source", _rewritten_source(source, rewriters)), ("within", partial(rewriting, rewriters))


def _rewritten_source(source: compat.SourceType, rewriters: Rewriters) -> compat.SourceType:
    """Triton's disk cache cannot see rewriters, so their text joins the hash."""

    class Rewritten(source):
        made_by = _rewritten_source, (source, rewriters)

        def hash(self) -> str:
            return f"{_hash_of(rewriters)}-{super().hash()}"

    return Rewritten


def rewritten(ptx: str, rewriters: Rewriters) -> str:
    return reduce(lambda code, rewriter: rewriter(code), rewriters, ptx)


@contextmanager
def rewriting(rewriters: Rewriters) -> Iterator[None]:
    """What other threads compile meanwhile stays as it is."""
    owner = get_ident()
    with (
        _ONE_HOOK_AT_A_TIME,
        compat.changing_ptx(lambda ptx: rewritten(ptx, rewriters), lambda: get_ident() == owner),
    ):
        yield


@cache
def _hash_of(rewriters: Rewriters) -> str:
    modules = (__name__, *(rewriter.__module__ for rewriter in rewriters))
    text = "".join(inspect.getsource(sys.modules[name]) for name in modules)
    return hashlib.sha256(text.encode()).hexdigest()
