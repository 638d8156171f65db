"""Checks a tensor that a call writes its result to."""

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.memory import overlaps_itself, shares_memory, tensors_in
from anyhead._spec.options import PACKING_KEYWORDS, Options


def check_out(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> None:
    if (out := options.out) is not None:
        check_like_result(out, q.dtype, q.device, (*q.shape[:-1], v.shape[-1]))
        check_apart(out, q, k, v, options)


def check_like_result(
    out: Tensor, dtype: torch.dtype, device: torch.device | None, shape: tuple[int, ...]
) -> None:
    checks.tensor("out", out, dtypes=(dtype,), device=device, fix=f"make it {dtype}, as the result is")
    checks.no_gradient(out=out)
    checks.shape("out", out, "like the result", shape)


def check_apart(out: Tensor, q: object, k: object, v: object, options: Options) -> None:
    if overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; clone it")
    named = {"q": q, "k": k, "v": v, **options.score._asdict(), "a tensor of score_mod or mask": options.mods}
    named |= dict(zip(PACKING_KEYWORDS, options.packing or (), strict=False))
    for name, value in (named | options._replace(out=None)._asdict()).items():
        if any(shares_memory(out, tensor) for tensor in tensors_in(value)):
            raise ValueError(f"out shares memory with {name}; give it memory of its own")
