"""Changes the PTX of the kernels for sm_90 on its way from Triton to the assembler."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock, get_ident
from typing import Any

import triton

from anyhead._kernels.gluon import GluonASTSource
from anyhead._kernels.hopper import narrowing, one_copy, operand_copies

_ONE_HOOK_AT_A_TIME = Lock()


class RewrittenSource(GluonASTSource):
    """Triton's disk cache does not see the rewriters, so their text is a part of the source's hash."""

    def hash(self) -> str:
        return f"{_rewriters_hash()}-{super().hash()}"


def rewritten(ptx: str) -> str:
    return one_copy.with_one_copy(narrowing.narrowed(operand_copies.without_operand_copies(ptx)))


@contextmanager
def rewriting() -> Iterator[None]:
    """Triton has one hook for all threads. What other threads compile meanwhile stays as it is."""
    with _ONE_HOOK_AT_A_TIME:
        owner, earlier = get_ident(), triton.knobs.runtime.add_stages_inspection_hook

        def hook(*arguments: Any) -> Any:
            """With no arguments, Triton asks for an addition to its cache's key, and for the hash of that."""
            if arguments and get_ident() == owner:
                usual = arguments[1]["ptx"]
                arguments[1]["ptx"] = lambda *given: rewritten(usual(*given))
            return earlier(*arguments) if earlier else ("", "")

        triton.knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            triton.knobs.runtime.add_stages_inspection_hook = earlier


REWRITTEN = (("source", RewrittenSource), ("within", rewriting))  # a launch's options


@cache
def _rewriters_hash() -> str:
    text = "".join(map(inspect.getsource, (sys.modules[__name__], narrowing, one_copy, operand_copies)))
    return hashlib.sha256(text.encode()).hexdigest()
