"""Ways to make a stray access to memory show."""

from contextlib import contextmanager
from unittest.mock import patch

import torch


def extents(value):
    """From a tensor's first byte to one past its last."""
    if isinstance(value, tuple):
        return [extent for member in value for extent in extents(member)]
    if not isinstance(value, torch.Tensor) or not value.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return [(value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize)]


@contextmanager
def poisoned_allocations():
    """In this mode `torch.empty` gives NaN or the largest integer: in results, and in scratch space too."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def checked_accesses():
    """In Triton's interpreter, each load and store must stay within one of its launch's tensors."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from anyhead._runtime import launcher

    allowed = []

    def check(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            low, high = int(addresses.min()), int(addresses.max()) + size
            assert any(start <= low and high <= end for start, end in allowed), "an access is out of bounds"

    def load(pointers, mask, *others, usual=builder.create_masked_load):
        check(pointers, mask)
        return usual(pointers, mask, *others)

    def store(pointers, values, mask, *others, usual=builder.create_masked_store):
        check(pointers, mask)
        return usual(pointers, values, mask, *others)

    def run(launches, *others, usual=launcher.run):
        for launch in launches:
            allowed[:] = extents(launch.arguments)
            usual([launch], *others)

    with (
        patch.object(builder, "create_masked_load", load),
        patch.object(builder, "create_masked_store", store),
        patch.object(launcher, "run", run),
    ):
        yield
