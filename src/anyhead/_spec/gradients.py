"""What a backward pass takes beside its Call, and what it fills."""

from typing import NamedTuple

from torch import Tensor

LARGE = 2.0**15  # stands in for infinity


class Upstream(NamedTuple):
    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor | None
    is_part: bool  # `out` and `lse` cover more keys than the call has


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor  # these two must hold zeros for any keys that no sequence uses
    v: Tensor
    mask: Tensor | None  # contiguous, with all the keys, and of size 1 on the other axes along which to sum
    deltas: Tensor  # two like lse, which add up to out · out_grad - lse_grad, or 0 for an empty row
    slopes: Tensor | None  # like lse: each row's part of its ALiBi slope's gradient
    captured: tuple[Tensor | None, ...]  # zeros in lse's dtype, for those of the mods' tensors that get one
