"""What the releases of Triton can compile, and the error when one cannot."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyhead._spec.target import Gpu

# The first and the last minor release of Triton 3 that compile for the targets with this prefix.
_LIMITS = {"gfx906": (8, None), "gfx101": (6, 7), "gfx103": (6, 8), "sm_110": (7, None)}
_WITH_TORCH = {7: ("3.7.1", "2.13"), 8: ("3.8.0", "2.14")}


class CompilerError(RuntimeError):
    """Triton cannot build a kernel."""


def check_target(target: Gpu, release: str) -> None:
    """Before compiling, since some of these failures end the process."""
    major, minor = map(int, release.split(".")[:2])
    for prefix, (first, last) in _LIMITS.items():
        is_too_new = last is not None and (major, minor) > (3, last)
        if target.name.startswith(prefix) and (is_too_new or (major, minor) < (3, first)):
            able, torch = _WITH_TORCH[last or first]
            raise RuntimeError(
                f"Triton {release} cannot compile for {target.name}; "
                f"install Triton {able}, which comes with torch {torch}"
            )


@contextmanager
def blamed_on_triton(doing: str) -> Iterator[None]:
    """A pass of its compiler fails with a RuntimeError, and a changed interface with the last two."""
    import triton

    try:
        yield
    except (triton.TritonError, RuntimeError, AttributeError, TypeError) as failure:
        cause = f"{type(failure).__name__}: {' '.join(str(failure).split())[-200:]}"
        raise CompilerError(f"Triton {triton.__version__} failed {doing} ({cause})") from failure
