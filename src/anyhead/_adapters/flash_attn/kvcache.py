"""Appends to a cache and attends over it."""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from anyhead._adapters.flash_attn.appending import check_room, places_in, spoilt
from anyhead._adapters.flash_attn.conventions import NAMES, WindowSize, in_pages, score_options
from anyhead._api import checks
from anyhead._api.attention import attention
from anyhead._api.cache import write_cache
from anyhead._api.checks.lengths import check_within, is_readable
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import per_sequence
from anyhead._api.checks.writes import checked_target
from anyhead._api.dispatch.backward import needs_gradients
from anyhead._api.dispatch.replay import replayed
from anyhead._api.dtensor import BY_TOKEN, Axes, Sharding, grouped, is_dtensor
from anyhead._api.explanation import explain
from anyhead._api.renaming import with_names
from anyhead._api.rotary import checked_rotary, rotated
from anyhead._api.scales import with_scale_in_q
from anyhead._api.step import append_and_attend, can_step
from anyhead._api.torch_ops.library import is_traced, is_traced_size
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.options import from_keywords
from anyhead._spec.writes import Rotary

_NAMES = NAMES | {
    "k": "k_cache",
    "v": "v_cache",
    "return_lse": "return_softmax_lse",
    "kv_lens": "cache_seqlens",
    "kv_indices": "cache_leftpad",
}


@has_side_effect
@fx_leaf
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches from `cache_seqlens` on, and then attends over them.

    Tokens that do not fit raise `ValueError`. Where only the device can tell, nothing is written for that
    sequence, and its result is NaN.

    Args:
        k_cache, v_cache: (batch, seq, heads, dim), or with `block_table` (pages, page size, heads, dim).
        rotary_cos, rotary_sin: (positions, rotated columns / 2), for `q` and `k`. Without `causal` or a
            window, every query is at position `cache_seqlens`.
        cache_seqlens: the tokens already there, `cache_leftpad` included. It is not advanced.
        cache_batch_idx: (batch,) int32; each sequence's entry of the caches.
        cache_leftpad: (batch,) int32; the leading tokens to pass over.
        num_splits: a hint for flash-attn's scheduler, with no bearing on the result. The planner splits here.
    """
    if is_dtensor(q):
        return _on_shards(
            q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
            cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
            block_table=block_table, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
            softcap=softcap, rotary_interleaved=rotary_interleaved, alibi_slopes=alibi_slopes,
            num_splits=num_splits, return_softmax_lse=return_softmax_lse,
        )  # fmt: skip
    checks.tensor("q", q, dtypes=checks.FLOATS)
    checks.axes("q", q.shape, "batch", "q_len", "q_heads", "head_dim")
    checks.integer("num_splits", num_splits, 0)
    table = table_for(q.shape[0], q.device, cache_batch_idx, block_table)
    keys, values = _addressed(k_cache, v_cache, table, q.shape[0])
    lengths = _lengths(q, cache_seqlens, keys)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"return_lse": return_softmax_lse, "kv_lens": lengths}
    if cache_leftpad is not None:
        per_sequence("cache_leftpad", cache_leftpad, q.shape[0], q.device)
        if is_readable(cache_leftpad):
            check_within("cache_leftpad", cache_leftpad, repeat(keys.shape[1]))
        key = torch.arange(keys.shape[1], dtype=torch.int32, device=q.device)
        options["kv_indices"] = key.where(key >= cache_leftpad[:, None, None], -1)  # a mask would read NaN
    rotates = rotary_cos is not None or rotary_sin is not None
    if k is None and v is None and not rotates:
        return with_names(_NAMES, attention, q, keys, values, **options)

    k, v, lengths = _checked_new_tokens(q, k, v, lengths)
    checks.no_gradient(k=k, v=v)
    known = None if isinstance(cache_seqlens, Tensor) else cache_seqlens
    check_room(keys, lengths, known, k.shape[1])
    rotary = checked_rotary(rotary_cos, rotary_sin, rotary_interleaved, q, keys.shape[1]) if rotates else None
    q_advances, given = checks.flag("causal", causal) or bool(options["window"]), from_keywords(**options)
    if with_names(_NAMES, can_step, q, (keys, values), k, given):
        step = (append_and_attend, q, (keys, values), (k, v), rotary, q_advances, given)
        out, lse = with_names(_NAMES, replayed, *step)
        return out if lse is None else (out, lse)

    table_name = "block_table" if cache_batch_idx is None else "cache_batch_idx"
    slots, options["kv_lens"], lost = places_in(keys, lengths, known, k.shape[1], table_name)
    if rotary is not None:
        q, k = _rotated(q, lengths, q_advances, rotary), _rotated(k, lengths, True, rotary)
    q, scored = with_names(_NAMES, with_scale_in_q, q, from_keywords(**options))
    options["scale"] = scored.scale
    with_names(_NAMES, needs_gradients, q, keys, values, scored)
    if not is_traced(q):  # a refusal must come before the caches change
        with_names(_NAMES, explain, q, keys, values, **options)
    _append(keys, values, k.flatten(0, 1), v.flatten(0, 1), slots)
    result = attention(q, keys, values, **options)
    if lost is None:
        return result
    return tuple(spoilt(x, lost) for x in result) if return_softmax_lse else spoilt(result, lost)


def _on_shards(**given: Any) -> Any:
    """With a table, any sequence may use any part of the caches, so only the heads can be split."""
    is_direct = given["block_table"] is None and given["cache_batch_idx"] is None
    batch = "batch" if is_direct else None
    rows: Axes = (batch, *BY_TOKEN[1:])
    axes: dict[str, Axes] = {"q": rows, **dict.fromkeys(("k_cache", "v_cache", "k", "v"), grouped(rows))}
    axes |= {"cache_seqlens": (batch,), "cache_leftpad": (batch,), "alibi_slopes": (batch, "head")}
    operands = {name: (x, axes.get(name, ())) for name, x in given.items()}
    sharding = Sharding(operands, ("q", "k_cache", "v_cache"))
    result = flash_attn_with_kvcache(**sharding.shards(() if given["k"] is None else ("k_cache", "v_cache")))
    if not given["return_softmax_lse"]:
        return sharding.joined(result, rows)
    return sharding.joined(result[0], rows), sharding.joined(result[1], (batch, "head", None))


def table_for(
    batch: int, device: torch.device, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    """An entry of a plain cache is one long page."""
    if cache_batch_idx is None:
        return block_table
    if block_table is not None:
        raise ValueError("cache_batch_idx is given with block_table; index the table's rows with it instead")
    per_sequence("cache_batch_idx", cache_batch_idx, batch, device)
    return cache_batch_idx[:, None]


def _addressed(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, batch: int
) -> tuple[KeysOrValues, KeysOrValues]:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        checks.axes(name, getattr(cache, "shape", torch.Size()), "batch or pages", "tokens", "heads", "dim")
    if table is None:
        if not is_traced(k_cache) and k_cache.shape[0] == v_cache.shape[0] == batch:  # slicing takes time
            return k_cache, v_cache
        return k_cache[:batch], v_cache[:batch]
    return in_pages("k_cache", k_cache, table), in_pages("v_cache", v_cache, table)


def _lengths(q: Tensor, cache_seqlens: int | Tensor | None, keys: KeysOrValues) -> Tensor | None:
    if isinstance(cache_seqlens, Tensor):
        if is_traced_size(cache_seqlens):
            return cache_seqlens.to(q.device, torch.int32).expand(q.shape[0])
        per_sequence("cache_seqlens", cache_seqlens, q.shape[0], q.device)
    elif cache_seqlens is not None:
        length = checks.integer("cache_seqlens", cache_seqlens, 0)
        checks.at_most("cache_seqlens", length, "tokens", keys.shape[1], "use a longer cache")
        return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)
    return cache_seqlens


def _checked_new_tokens(q: Tensor, k: Any, v: Any, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if k is None or v is None or lengths is None:
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; to append or rotate, pass all of k, v and cache_seqlens")
    for name, new in (("k", k), ("v", v)):
        checks.tensor(name, new, dtypes=checks.FLOATS, device=q.device)
        checks.axes(name, new.shape, "batch", "new tokens", "kv_heads", "dim")
    checks.shape("k", k, "like q in batch and head size", (q.shape[0], *k.shape[1:3], q.shape[3]))
    checks.shape("v", v, "like k in all but the head size", (*k.shape[:3], v.shape[3]))
    return k, v, lengths


def _rotated(x: Tensor, starts: Tensor, advances: bool, rotary: Rotary) -> Tensor:
    positions = starts[:, None] + torch.arange(x.shape[1] if advances else 1, device=x.device)
    return rotated(x, positions.clamp(0, rotary.cos.shape[0] - 1), rotary)


def _append(keys: KeysOrValues, values: KeysOrValues, k: Tensor, v: Tensor, slots: Tensor) -> None:
    checked_target(values, v)
    write_cache(keys, k, slots)
    write_cache(values, v, slots)
