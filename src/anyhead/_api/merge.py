"""Joins attention results over disjoint keys."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dtensor import BY_HEAD, BY_TOKEN, Sharding, is_dtensor
from anyhead._api.torch_ops.symbolic import fx_leaf


@fx_leaf
def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attending to all the parts' keys at once.

    Each part is a result of `attention` or `varlen_attention` with `return_lse=True`, for the same
    queries. A part whose `lse` is -inf adds nothing. Give `sinks` to just one of the parts.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, Iterable):
            raise TypeError(f"{name} is a {type(parts).__name__}; pass a list of tensors")
    outs, lses = list(outs), list(lses)
    if outs and len(outs) == len(lses) and is_dtensor(outs[0]):
        return _merge_shards(outs, lses)
    _check_parts(outs, lses)
    part_lses = torch.stack(lses).to(sum_dtype(outs[0]))
    peak = part_lses.detach().amax(0).clamp(min=torch.finfo(part_lses.dtype).min)
    weights = (part_lses - peak).exp()
    total = weights.sum(0)
    is_empty = total == 0
    total = total.masked_fill(is_empty, 1)
    merged = torch.zeros_like(outs[0], dtype=total.dtype, memory_format=torch.contiguous_format)
    for out, lse, share in zip(outs, lses, (weights / total).mT[..., None], strict=True):
        merged = merged.addcmul(out.where(lse.mT[..., None] != -math.inf, 0), share)
    return merged.to(outs[0].dtype), (peak + total.log()).masked_fill(is_empty, -math.inf)


def _merge_shards(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    of_out, of_lse = BY_TOKEN[-outs[0].ndim :], BY_HEAD[:3][1 - outs[0].ndim :]
    operands = {f"outs[{i}]": (out, of_out) for i, out in enumerate(outs)}
    operands |= {f"lses[{i}]": (lse, of_lse) for i, lse in enumerate(lses)}
    sharding = Sharding(operands, operands)
    own = [*sharding.shards().values()]
    out, lse = merge(own[: len(outs)], own[len(outs) :])
    return sharding.joined(out, of_out), sharding.joined(lse, of_lse)


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs has {len(outs)} parts and lses {len(lses)}; give both the same number, 1 or more"
        )
    first = outs[0]
    checks.tensor("outs[0]", first, dtypes=checks.FLOATS)
    if first.ndim not in (3, 4):
        raise ValueError(f"outs[0] has shape {tuple(first.shape)}; make it ([batch,] tokens, heads, v_dim)")
    *batch, tokens, heads, _ = first.shape
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.tensor(f"outs[{i}]", out, dtypes=(first.dtype,), device=first.device)
        checks.tensor(f"lses[{i}]", lse, dtypes=(torch.float32, torch.float64), device=first.device)
        checks.shape(f"outs[{i}]", out, "like outs[0]", tuple(first.shape))
        checks.shape(f"lses[{i}]", lse, "([batch,] heads, tokens)", (*batch, heads, tokens))
