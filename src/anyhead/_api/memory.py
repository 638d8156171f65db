"""Which memory a call's tensors cover."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from anyhead._api.torch_ops.symbolic import Container
from anyhead._spec.call import span

_MOST_WORK = 10**5  # of numpy's exact test, which takes far less for any slices of one tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Container, tuple, list)):
        for member in vars(value).values() if isinstance(value, Container) else value:
            yield from tensors_in(member)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Slices of one tensor may interleave without that."""
    if a.is_meta or a.device != b.device or not -span(b) < b.data_ptr() - a.data_ptr() < span(a):
        return False
    try:
        return np.shares_memory(_never_read(a), _never_read(b), max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    """It also holds for the rare strides that interleave two axes."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def _never_read(tensor: Tensor) -> np.ndarray:
    """An array at the same addresses, which may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
