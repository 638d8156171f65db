"""Writes new keys or values into a cache."""

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from anyhead._api import checks
from anyhead._api.checks.operands import KeysOrValues, source_of
from anyhead._api.paged import Paged
from anyhead._api.pieces import pieces
from anyhead._api.quantized import Quantized, encoded, stored_words
from anyhead._api.torch_ops.library import is_traced
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.call import MAX_INDEX, Source
from anyhead._spec.formats import F8_MAX

_F8_ROUNDS_TO_MAX = 464  # half a step past the largest value
_F8_NAN = 0x7F


@has_side_effect
@fx_leaf
def write_cache(cache: KeysOrValues, new: Tensor, slots: Tensor) -> None:
    """Stores `new`, (tokens, kv_heads, dim), at the flat row numbers `slots`, in the cache's format.

    Row `page * page_size + i` is token i of a page (or of a batch entry, where the cache is not paged).
    A slot of -1, or any other outside the cache, is skipped. Safe in a CUDA graph.
    A value too large for an fp8 cache's scale raises on a CPU, and is stored as NaN elsewhere.
    """
    target = checked_target(cache, new, slots)
    if not (new.numel() and target.data.numel()) or new.is_meta:
        return
    pages = cache.pages if isinstance(cache, Paged) else cache
    if target.format.name == "f8_e4m3":
        stored = pages.data if isinstance(pages, Quantized) else pages
        rows = _f8_rows(new, target, slots).view(stored.dtype)
    elif isinstance(pages, Quantized):
        stored, rows = pages.data, encoded(new, pages.format)
    else:
        stored, rows = pages, new if new.dtype == pages.dtype else target.format.encode(new).view(pages.dtype)
    if new.is_cuda and not is_traced(new):
        from anyhead._kernels.small.cache_write import launches
        from anyhead._runtime import launcher

        words = stored_words(Quantized(rows, pages.format)) if isinstance(pages, Quantized) else rows
        launcher.run(launches(target.data, words, slots), new.device)
    else:
        _index_rows(stored if stored.ndim == 4 else stored[None], rows, slots)


def _f8_rows(new: Tensor, target: Source, slots: Tensor) -> Tensor:
    """The cache's other rows share its scale, so the scale cannot grow to fit these."""
    rows = encoded(new, "f8_e4m3", target.scale)
    scale = new.new_ones(1, dtype=torch.float32) if target.scale is None else target.scale.abs()[:, None]
    limits = (scale * _F8_ROUNDS_TO_MAX).expand(new.shape)
    if new.device.type != "cpu" or is_traced(new):  # reading it would make the host wait
        return rows.masked_fill(new.abs() > limits, _F8_NAN)
    kept = _is_kept(target.data, slots)[:, None, None].expand(new.shape)
    for piece in pieces(new.shape, new.device):
        if (past := (new[piece].abs() > limits[piece]) & kept[piece]).any():
            value, limit = new[piece][past][0], limits[piece][past][0] / _F8_ROUNDS_TO_MAX * F8_MAX
            raise ValueError(
                f"new holds {value:g}, but this fp8 cache holds at most ±{limit:g}; "
                "make the cache a Quantized with a larger scale, or clamp new"
            )
    return rows


def _is_kept(pages: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots // pages.shape[1] < pages.shape[0])


def _index_rows(pages: Tensor, rows: Tensor, slots: Tensor) -> None:
    """In PyTorch's operations: Inductor would hand a view to an op of ours without its dynamic offset.

    So that no size depends on the slots, a skipped token repeats a kept write, or else changes nothing.
    """
    page_size, kept = pages.shape[1], _is_kept(pages, slots)
    token = torch.arange(slots.shape[0], device=slots.device).where(kept, kept.int().argmax())
    slots = slots[token].where(kept.any(), 0)
    pages.index_put_((slots // page_size, slots % page_size), rows[token].where(kept.any(), pages[0, 0]))


def checked_target(cache: KeysOrValues, new: Tensor, slots: Tensor) -> Source:
    checks.tensor("new", new, dtypes=checks.FLOATS)
    checks.no_gradient(new=new)
    checks.axes("new", new.shape, "tokens", "kv_heads", "dim")
    checks.tensor("slots", slots, dtypes=(torch.int32, torch.int64), device=new.device)
    checks.shape("slots", slots, "(tokens,)", (new.shape[0],))
    pages = cache.pages if isinstance(cache, Paged) else cache
    flat = len(getattr(pages, "shape", ())) == 3
    axes = ("rows",) if flat else ("pages", "page_size")
    target = source_of("cache", pages, new.device, *axes, "kv_heads", "dim")
    checks.shape(
        "new", new, "(tokens, kv_heads, dim) like the cache", (new.shape[0], target.heads, target.dim)
    )
    checks.at_most("cache", max(target.data.shape[:2]), "rows or pages", MAX_INDEX, "write to a part of it")
    checks.at_most("new", new.shape[1] * new.shape[2], "numbers a token", MAX_INDEX, "write fewer heads")
    checks.at_most("new", new.shape[0], "tokens", MAX_INDEX, "split the call")
    if any(
        size > 1 and not stride for size, stride in zip(target.data.shape, target.data.stride(), strict=True)
    ):
        raise ValueError(f"cache has strides {target.data.stride()}, so its rows share memory; clone it")
    if new.is_cuda and target.data.dtype == torch.float64:
        raise TypeError(
            "cache has dtype torch.float64, which only the CPU takes; convert it to torch.float32"
        )
    return target
