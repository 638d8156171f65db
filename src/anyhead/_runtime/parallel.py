"""Compiles many variants at once, into Triton's disk cache.

Much of Triton's compiler is Python, so threads would take turns. These processes are plain subprocesses:
those of `multiprocessing` would import the user's script again, and a daemon may not start them.
"""

import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from typing import Any

from anyhead._runtime import compat
from anyhead._runtime.compiler import Variant, compile_variant
from anyhead._spec.target import Gpu

_MOST_PROCESSES = 16
_WORKER = f"from {__name__} import work; work()"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if name := compat.qualified_name(value):
            return resolve_name, (name,)
        return getattr(value, "made_by", NotImplemented) if isinstance(value, type) else NotImplemented


def compile_all(variants: list[Variant], target: Gpu) -> None:
    """A variant that fails is left out. Whoever needs it then compiles it again, and sees why."""

    def run(share: list[Variant]) -> None:
        _Pickler(given := io.BytesIO()).dump((share, target))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(
            [sys.executable, "-c", _WORKER], input=given.getvalue(), env=environment, capture_output=True
        )

    count = min(len(variants), os.cpu_count() or 1, _MOST_PROCESSES)
    with ThreadPoolExecutor(_MOST_PROCESSES) as pool:
        list(pool.map(run, (variants[first::count] for first in range(count))))


def work() -> None:
    variants, target = pickle.load(sys.stdin.buffer)
    for variant in variants:
        for function in (variant.kernel, *variant.arguments):
            compat.hash_callees_first(function)
        compile_variant(variant, target)
