"""Changes the kernel's PTX on its way from Triton to the assembler."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import triton

from anyhead._kernels.hopper.narrowing import narrowed
from anyhead._kernels.hopper.one_copy import with_one_copy

_ONE_HOOK_AT_A_TIME = Lock()


def _rewritten(ptx: str) -> str:
    # Another release may start and end its warps otherwise, and the kernel would then hang.
    return with_one_copy(narrowed(ptx)) if triton.__version__.startswith("3.6.") else narrowed(ptx)


def _hook(_backend: Any = None, stages: dict[str, Any] | None = None, *_: Any) -> tuple[str, int]:
    """Later releases also call it with no arguments, for a key and its hash."""
    if stages is not None:
        usual = stages["ptx"]
        stages["ptx"] = lambda *arguments: _rewritten(usual(*arguments))
    return "rewritten", 0


@contextmanager
def rewriting() -> Iterator[None]:
    with _ONE_HOOK_AT_A_TIME, triton.knobs.runtime.scope():
        triton.knobs.runtime.add_stages_inspection_hook = _hook
        yield
