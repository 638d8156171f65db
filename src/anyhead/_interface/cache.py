"""Writes new keys or values into a cache."""

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.library import is_traced, torch_op
from anyhead._interface.op_arguments import put_together, taken_apart
from anyhead._interface.operands import KeysOrValues, source_of
from anyhead._interface.paged import Paged
from anyhead._interface.quantized import Quantized, quantize, stored_words
from anyhead._spec.call import Source


def write_cache(cache: KeysOrValues, new: Tensor, slots: Tensor) -> None:
    """Stores `new`, (tokens, kv_heads, dim), at the flat row numbers `slots`, in the cache's format.

    Row `page * page_size + i` is token i of a page (or of a batch entry, where the cache is not paged).
    A slot of -1, or any other outside the cache, is skipped. Safe in a CUDA graph.
    """
    checks.no_gradient(new=new)
    if is_traced(new):
        _write_op(*taken_apart(cache), new, slots)
    else:
        _write(cache, new, slots)


def checked_target(cache: KeysOrValues, new: Tensor, slots: Tensor) -> Source:
    checks.tensor("new", new, dtypes=checks.FLOATS)
    checks.no_gradient(new=new)
    checks.axes("new", new.shape, "tokens", "kv_heads", "dim")
    checks.tensor("slots", slots, dtypes=(torch.int32, torch.int64), device=new.device)
    checks.shape("slots", slots, "(tokens,)", (len(new),))
    pages = cache.pages if isinstance(cache, Paged) else cache
    flat = len(getattr(pages, "shape", ())) == 3
    axes = ("rows",) if flat else ("pages", "page_size")
    target = source_of("cache", pages, new.device, *axes, "kv_heads", "dim")
    checks.shape("new", new, "(tokens, kv_heads, dim) like the cache", (len(new), target.heads, target.dim))
    if any(
        size > 1 and not stride for size, stride in zip(target.data.shape, target.data.stride(), strict=True)
    ):
        raise ValueError(f"cache has strides {target.data.stride()}, so its rows share memory; clone it")
    if new.is_cuda and target.data.dtype == torch.float64:
        raise TypeError(
            "cache has dtype torch.float64, which only the CPU takes; convert it to torch.float32"
        )
    return target


def _write(cache: KeysOrValues, new: Tensor, slots: Tensor) -> None:
    target = checked_target(cache, new, slots)
    pages = cache.pages if isinstance(cache, Paged) else cache
    if not (new.numel() and target.data.numel()) or new.is_meta:
        return

    if isinstance(pages, Quantized):
        rows = stored_words(quantize(new, pages.format, pages.scale))
    else:
        rows = new if new.dtype == pages.dtype else target.format.encode(new).view(pages.dtype)
    if new.device.type == "cuda":
        from anyhead._kernels import launcher
        from anyhead._kernels.scatter.launch import launches

        launcher.run(launches(target.data, rows, slots), new.device)
    else:
        count, page_size = target.data.shape[:2]
        kept = (slots >= 0) & (slots // page_size < count)
        target.data[slots[kept] // page_size, slots[kept] % page_size] = rows[kept]


_write_op = torch_op(
    "write_cache(Tensor(a!) cache, str? format, Tensor? scale, Tensor? table, Tensor new, Tensor slots)"
    " -> ()",
    lambda *arguments: _write(put_together(*arguments[:4]), *arguments[4:]),
    lambda *arguments: None,
)
