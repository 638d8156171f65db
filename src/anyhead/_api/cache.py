"""Writes new keys and values into caches."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from anyhead._api import checks
from anyhead._api.checks.lengths import is_readable
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.writes import check_size, checked_target
from anyhead._api.dispatch.forward import gpu_for, launch
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.memory import shares_memory
from anyhead._api.paged import Paged
from anyhead._api.pieces import pieces
from anyhead._api.quantized import Quantized, encoded, token_scales
from anyhead._api.rotary import checked_rotary, rotated
from anyhead._api.torch_ops.library import is_traced
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.call import Source
from anyhead._spec.formats import Fp8Format
from anyhead._spec.writes import Write

_INDICES = (torch.int32, torch.int64)


@has_side_effect
@fx_leaf
def write_cache(
    cache: KeysOrValues | tuple[KeysOrValues, KeysOrValues],
    new: Tensor | tuple[Tensor, Tensor],
    slots: Tensor,
    *,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    positions: Tensor | None = None,
    rotary_interleaved: bool = False,
    saturate: bool = False,
) -> None:
    """Stores `new`, (tokens, kv_heads, dim), at the flat row numbers `slots`, in the cache's format.

    Given the pairs `(k_cache, v_cache)` and `(k, v)`, it stores both in one launch. Safe in a CUDA graph.
    A value too large for an fp8 cache's scale raises on a CPU, and is stored as NaN elsewhere.

    Args:
        slots: (tokens,). Row `page * page_size + i` is token i of a page (or of a batch entry, where the
            cache is not paged). A slot of -1, or any other outside the cache, is skipped.
        rotary_cos, rotary_sin: (positions, rotated columns / 2). They rotate K's leading columns first.
        positions: (tokens,); each token's row in those two.
        rotary_interleaved: a pair is two neighbouring columns, and not one from each half.
        saturate: a value too large for an fp8 cache's scale is stored as the largest that fits.
    """
    arguments = (cache, new, slots, rotary_cos, rotary_sin, positions, rotary_interleaved, saturate)
    is_pair = isinstance(new, (tuple, list)) and len(new) > 0
    if is_traced(new[0] if is_pair else new):
        _write(*arguments, True)
    else:
        replayed_untraced(_write, (*arguments, False))


def _write(
    cache: Any, new: Any, slots: Any, cos: Any, sin: Any, positions: Any, interleaved: Any, saturate: Any,
    traced: bool,
) -> None:  # fmt: skip
    caches, writes = _checked_writes(cache, new, slots)
    if checks.flag("saturate", saturate):
        if not any(isinstance(write.cache.format, Fp8Format) for write in writes):
            raise ValueError(
                f"saturate=True, but cache is {writes[0].cache.format.name}, not fp8; leave it out"
            )
        writes = [write._replace(saturates=True) for write in writes]
    first = writes[0].new
    if checks.flag("rotary_interleaved", interleaved) or any(x is not None for x in (cos, sin, positions)):
        writes[0] = writes[0]._replace(rotary=checked_rotary(cos, sin, interleaved, first, 1))
        _check_positions(positions, slots, writes[0])
    if first.is_meta:
        return
    if not traced:
        if len(writes) == 2 and shares_memory(writes[0].cache.data, writes[1].cache.data):
            raise ValueError("cache[1] shares memory with cache[0]; if V lies within K, write K alone")
        writes = apart_from_caches(writes)
    used = [i for i, write in enumerate(writes) if write.new.numel() and write.cache.data.numel()]
    if used and not traced and (gpu := gpu_for(first.device)):
        from anyhead._kernels.small.cache_write import to_slots

        writing = to_slots([writes[i] for i in used], slots, positions, gpu.has_pdl)
        launch([writing], first.device, [], [x for write in writes for x in write.overwritten])
    else:  # all is encoded, and so checked, before anything changes
        for stored, rows in [x for i in used for x in _encoded_rows(caches[i], writes[i], slots, positions)]:
            _index_rows(stored, rows, slots)


def apart_from_caches(writes: list[Write]) -> list[Write]:
    """Rows that move within the caches are copied first, since the kernel reads and writes in no order."""
    stored = [x for write in writes for x in write.overwritten]
    return [
        write._replace(new=write.new.clone()) if any(shares_memory(write.new, x) for x in stored) else write
        for write in writes
    ]


def _checked_writes(cache: Any, new: Any, slots: Tensor) -> tuple[list[KeysOrValues], list[Write]]:
    if not isinstance(cache, (tuple, list)):
        given = [(cache, new, ("cache", "new"))]
    elif len(cache) != 2:
        raise TypeError(
            f"cache is a {type(cache).__name__} of {len(cache)}; pass one cache, or (k_cache, v_cache)"
        )
    elif not isinstance(new, (tuple, list)) or len(new) != 2:
        raise TypeError(f"new is a {type(new).__name__}, but cache is a pair; pass (k, v)")
    else:
        given = [(cache[i], new[i], (f"cache[{i}]", f"new[{i}]")) for i in range(2)]
    writes = []
    for own, rows, names in given:
        checks.tensor(names[1], rows, dtypes=checks.FLOATS)
        checks.no_gradient(**{names[1]: rows})
        checks.axes(names[1], rows.shape, "tokens", "kv_heads", "dim")
        checks.tensor("slots", slots, dtypes=_INDICES, device=rows.device)
        checks.shape("slots", slots, "(tokens,)", (rows.shape[0],))
        writes.append(Write(checked_target(own, rows, names), rows[None]))
    check_size([rows for _, rows, _ in given])
    return [own for own, _, _ in given], writes


def _check_positions(positions: Any, slots: Tensor, write: Write) -> None:
    checks.tensor("positions", positions, dtypes=_INDICES, device=slots.device)
    checks.shape("positions", positions, "(tokens,)", tuple(slots.shape))
    assert write.rotary is not None
    if is_readable(positions) and write.cache.data.numel():
        used, count = positions[_is_kept(write.cache.data, slots)], len(write.rotary.cos)
        for position in used[(used < 0) | (used >= count)][:1].tolist():
            raise ValueError(
                f"positions has {position}, but rotary_cos has {count} rows; use 0 to {count - 1}"
            )


def _encoded_rows(
    cache: KeysOrValues, write: Write, slots: Tensor, positions: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that changes, with four axes, and its new rows."""
    target, pages = write.cache, cache.pages if isinstance(cache, Paged) else cache
    new = write.new[0] if write.rotary is None else rotated(write.new[0], positions, write.rotary)
    stored, format = pages.data if isinstance(pages, Quantized) else pages, target.format
    stored = stored if stored.ndim == 4 else stored[None]
    if target.row_scales is not None:
        scales, places = token_scales(new, format.name), target.row_scales
        if write.shares_scales:
            scales, places = scales.amax(1, keepdim=True), places[:, :, :1]
        return [(stored, encoded(new, format.name, scales)), (places[..., None], scales[..., None])]
    if isinstance(format, Fp8Format):
        rows = encoded(new, format.name, target.scale)
        rows = rows if write.saturates else _without_overflow(rows, new, target, format, slots)
        return [(stored, rows.view(stored.dtype))]
    if isinstance(pages, Quantized):
        return [(stored, encoded(new, format.name))]
    return [(stored, new if new.dtype == stored.dtype else format.encode(new).view(stored.dtype))]


def _without_overflow(rows: Tensor, new: Tensor, target: Source, format: Fp8Format, slots: Tensor) -> Tensor:
    """The cache's other rows share its scale, so the scale cannot grow to fit these."""
    scale = new.new_ones(1, dtype=torch.float32) if target.scale is None else target.scale.abs()[:, None]
    limits = (scale * format.rounds_to_largest).expand(new.shape)
    if new.device.type != "cpu" or is_traced(new):  # reading it would make the host wait
        return rows.masked_fill(new.abs() > limits, format.nan)
    kept = _is_kept(target.data, slots)[:, None, None].expand(new.shape)
    for piece in pieces(new.shape, new.device):
        if (past := (new[piece].abs() > limits[piece]) & kept[piece]).any():
            value, limit = (
                new[piece][past][0],
                limits[piece][past][0] / format.rounds_to_largest * format.largest,
            )
            raise ValueError(
                f"new holds {value:g}, but this fp8 cache holds at most ±{limit:g}; "
                "make the cache a Quantized with a larger scale, or pass saturate=True"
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
