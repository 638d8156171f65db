"""Runs kernels in Triton's interpreter, with the types that they are compiled for."""

from anyhead._runtime import compat
from anyhead._runtime.compiler import Launch, Stride


def run(launches: list[Launch]) -> None:
    for launch in launches:
        launch.kernel[(launch.programs,)](*map(_typed, launch.arguments))


def _typed(value: object) -> object:
    """The interpreter would give a stride 32 bits if it fits them, and its multiples might not."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_typed, value))
    if isinstance(value, Stride):
        return compat.interpreted_int64(value)
    return value
