"""On a CPU, the calls that can be replayed are those that came to one run of PyTorch's fused kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.cpu import fused

Layout = (
    tuple[torch.Size, tuple[int, ...]] | None
)  # of a view that begins where its tensor does, if it differs


class CpuReplay(NamedTuple):
    operands: list[tuple[int, Layout] | None]  # each with its index among the arguments' tensors
    is_causal: bool
    scale: float
    result: Layout

    def __call__(self, tensors: list[Tensor]) -> Tensor | None:
        """None if these numbers need the slower way."""
        q, k, v, mask = (x and _viewed(tensors[x[0]], x[1]) for x in self.operands)
        results = fused.run(q, k, v, mask, self.is_causal, self.scale)  # type: ignore[arg-type]
        return results and _viewed(results[0], self.result)


def cpu_replay(steps: list[fused.Step], tensors: list[Tensor], result: object) -> CpuReplay | None:
    """If the operands are views of the arguments, and the result is one of the kernel's."""
    if len(steps) != 1 or not isinstance(result, Tensor) or _start(result) != _start(steps[0].out):
        return None
    (operands, is_causal, scale, out), starts = steps[0], [*map(_start, tensors)]
    if any(x is not None and _start(x) not in starts for x in operands):
        return None
    places = [None if x is None else (i := starts.index(_start(x)), _layout(x, tensors[i])) for x in operands]
    return CpuReplay(places, is_causal, scale, _layout(result, out))


def _start(x: Tensor) -> tuple[int, torch.dtype, bool]:
    return x.data_ptr(), x.dtype, x.is_neg()


def _layout(view: Tensor, of: Tensor) -> Layout:
    return None if (view.shape, view.stride()) == (of.shape, of.stride()) else (view.shape, view.stride())


def _viewed(x: Tensor, layout: Layout) -> Tensor:
    return x if layout is None else x.as_strided(*layout).detach()
