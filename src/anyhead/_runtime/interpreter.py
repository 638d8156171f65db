"""Runs kernels in Triton's interpreter, with the types that they are compiled for."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from anyhead._runtime.compiler import Launch, Stride


def run(launches: list[Launch]) -> None:
    for launch in launches:
        launch.kernel[(launch.programs,)](*_typed(launch.arguments))


def _typed(value: Any) -> Any:
    """The interpreter would give a stride 32 bits if it fits them, and its multiples might not."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_typed, value))
    if isinstance(value, Stride):
        return tl.tensor(TensorHandle(np.array([value], dtype=np.int64), tl.int64), tl.int64)
    return value
