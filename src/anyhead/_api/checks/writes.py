"""Checks new rows against the cache that they go into."""

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.operands import KeysOrValues, source_of
from anyhead._api.paged import Paged
from anyhead._spec.call import MAX_INDEX, Source
from anyhead._spec.chunks import cdiv

_MOST_WITH_TOKEN_SCALES = 2**16  # numbers of a token, which one program holds


def checked_target(cache: KeysOrValues, new: Tensor, names: tuple[str, str] = ("cache", "new")) -> Source:
    """`new` is (tokens, kv_heads, dim), or has a batch axis too if the caller has checked its axes."""
    of_cache, of_new = names
    pages = cache.pages if isinstance(cache, Paged) else cache
    axes = ("rows",) if len(getattr(pages, "shape", ())) == 3 else ("pages", "page_size")
    target = source_of(of_cache, pages, new.device, *axes, "kv_heads", "dim")
    checks.shape(
        of_new, new, "(tokens, kv_heads, dim) like the cache", (*new.shape[:-2], target.heads, target.dim)
    )
    checks.at_most(of_cache, max(target.data.shape[:2]), "rows or pages", MAX_INDEX, "write to a part of it")
    most = MAX_INDEX if target.row_scales is None else _MOST_WITH_TOKEN_SCALES
    checks.at_most(of_new, target.heads * target.dim, "numbers a token", most, "write fewer heads")
    _check_has_own_rows(of_cache, target.data, 4)
    if target.row_scales is not None:
        _check_has_own_rows(f"{of_cache}.scale", target.row_scales, 2)
    if new.is_cuda and target.data.dtype == torch.float64:
        raise TypeError(
            f"{of_cache} has dtype torch.float64, which only the CPU takes; convert it to torch.float32"
        )
    return target


def check_size(news: list[Tensor]) -> None:
    """A program takes at most 32 runs of 32 numbers."""
    per_token = sum(cdiv(new.shape[-2] * cdiv(new.shape[-1], 32), 32) for new in news)
    checks.at_most("new", news[0].shape[0], "tokens", MAX_INDEX // max(per_token, 1), "split the call")


def _check_has_own_rows(name: str, tensor: Tensor, axes: int) -> None:
    if any(tensor.shape[axis] > 1 and not tensor.stride(axis) for axis in range(axes)):
        raise ValueError(f"{name} has strides {tensor.stride()}, so its rows share memory; clone it")
