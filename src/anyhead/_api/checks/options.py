"""Checks a call's options, and builds the `Call`."""

from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.mods import check_mods
from anyhead._api.dispatch.modes import current_mode
from anyhead._spec.call import MAX_LENGTH, MAX_OFFSET, MAX_SELECTING_QUERIES, UNBOUNDED, Call, Packing, Source
from anyhead._spec.dropout import Dropout, at_rate
from anyhead._spec.options import Options, Window
from anyhead._spec.score_options import PER_HEAD, ScoreOptions


def _product_dtype(q: Tensor, k: Source, v: Source) -> torch.dtype:
    """fp16 lacks the range of a wider K or V, and bf16 the precision of q."""
    is_wider = not {k.format.dtype, v.format.dtype}.isdisjoint((torch.bfloat16, torch.float32))
    return torch.float32 if q.dtype == torch.float16 and is_wider else q.dtype


def build_call(q: Tensor, k: Source, v: Source, options: Options, packing: Packing | None) -> Call:
    batch = q.shape[0] if packing is None else len(packing.q_starts) - 1
    left, right = _window(options.window)
    causal = _causal(options.causal, batch, q.device)
    mask = _mask(options.mask, q, k.length) if packing is None else _packed_mask(options.mask, q, packing)
    call = Call(
        q,
        k,
        v,
        product_dtype=_product_dtype(q, k, v),
        scale=k.dim**-0.5 if options.scale is None else checks.finite_number("scale", options.scale),
        left=left,
        right=0 if causal is True else right,
        causal=causal if isinstance(causal, Tensor) else None,
        q_offset=_q_offset(options.q_offset, batch, q.device),
        mask=mask,
        mask_by_token=packing is not None and options.mask is not None and options.mask.ndim < 4,
        score=_score_options(options.score, batch, q),
        sinks=_sinks(options.sinks, q),
        kv_lens=per_sequence("kv_lens", options.kv_lens, batch, q.device),
        kv_indices=_kv_indices(options.kv_indices, batch, q, packing is not None),
        packing=packing,
        dropout=_dropout(options.dropout, options.seed),
        return_lse=checks.flag("return_lse", options.return_lse),
        return_max_logit=checks.flag("return_max_logit", options.return_max_logit),
        batch_invariant=current_mode().batch_invariant,
        eight_bits=checks.precision(options.precision),
        out=options.out if options.out is None or packing is None else options.out[None],
        mods=options.mods,
        in_any_layout=options.in_any_layout,
    )
    if call.mods is not None:
        check_mods(call, call.mods)
    if call.eight_bits:
        _check_eight_bits(call)
    return call


def _check_eight_bits(call: Call) -> None:
    conflicts = {
        f"{name} is paged or quantised": x.table is not None or x.format.dtype not in checks.FLOATS
        for name, x in (("k", call.k), ("v", call.v))
    }
    conflicts |= {
        "kv_indices is given": call.kv_indices is not None,
        "dropout is given": call.dropout is not None,
        "return_max_logit=True": call.return_max_logit,
        "batch_invariant() holds": call.batch_invariant,
    }
    for conflict in filter(conflicts.get, conflicts):
        raise ValueError(
            f"precision='8bit', but {conflict}, which needs 16-bit products; leave one of them out"
        )


def window_sides(window: Any) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(
            f"window={window!r} is not a pair; pass (left, right), with None for an unbounded side"
        )
    return window[0], window[1]


def _window(window: Any) -> tuple[int, int]:
    window = window_sides(window)
    if any(isinstance(side, int) and side < 0 for side in window):
        raise ValueError(f"window={window} has a negative side; use 0 or more, or None for an unbounded side")
    left, right = (
        UNBOUNDED if side is None else min(checks.integer("window", side, 0), UNBOUNDED) for side in window
    )
    return left, right


def _causal(causal: Any, batch: int, device: torch.device) -> bool | Tensor:
    if not isinstance(causal, Tensor):
        return checks.flag("causal", causal)
    checks.tensor("causal", causal, dtypes=(torch.bool,), device=device)
    checks.shape("causal", causal, "a Python bool, or (batch,)", (batch,))
    return causal


def _q_offset(offset: Any, batch: int, device: torch.device) -> int | Tensor | None:
    if offset is None or isinstance(offset, Tensor):
        return per_sequence("q_offset", offset, batch, device)
    return checks.integer("q_offset", offset, -MAX_OFFSET, MAX_OFFSET)


def per_sequence(name: str, vector: Tensor | None, batch: int, device: torch.device) -> Tensor | None:
    if vector is not None:
        checks.indices(name, vector, device)
        checks.shape(name, vector, "(batch,)", (batch,))
    return vector


def _mask(mask: Tensor | None, q: Tensor, kv_len: int) -> Tensor | None:
    if mask is None:
        return None
    _check_mask_type(mask, q)
    full = (q.shape[0], q.shape[2], q.shape[1], kv_len)
    if not checks.broadcasts(mask, full):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; broadcast it to (batch, q_heads, q_len, kv_len): {full}"
        )
    return without_repeats(mask.view((1,) * (4 - mask.ndim) + tuple(mask.shape)))


def _packed_mask(mask: Tensor | None, q: Tensor, packing: Packing) -> Tensor | None:
    """Its keys count within each sequence. Its rows do too if it has a batch axis, or else are the tokens."""
    if mask is None:
        return None
    _check_mask_type(mask, q)
    batch, (_, tokens, heads, _) = len(packing.q_starts) - 1, q.shape
    rows, keys = (1, 1, *mask.shape)[-2:]
    full = (batch, heads, max(rows, 1), keys) if mask.ndim == 4 else (heads, tokens, keys)
    if not checks.broadcasts(mask, full):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; broadcast it to (q_heads, tokens, longest kv_len): "
            f"({heads}, {tokens}, n), or to (batch, q_heads, longest q_len, longest kv_len): "
            f"({batch}, {heads}, m, n)"
        )
    return without_repeats(mask.view((1,) * (4 - mask.ndim) + tuple(mask.shape)))


def _check_mask_type(mask: Tensor, q: Tensor) -> None:
    floats = checks.FLOATS if q.device.type != "cuda" else checks.FLOATS[:-1]
    checks.tensor("mask", mask, dtypes=(torch.bool, *floats), device=q.device)


def without_repeats(tensor: Tensor, axes: int = 4) -> Tensor:
    """Narrows to size 1 those of the first axes that were expanded, so that no work is done twice."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride()[:axes])]


def _dropout(rate: Any, seed: Tensor | None) -> Dropout | None:
    """The seed is drawn after the checks, where a tracer can see that. Until then a stand-in serves."""
    if not 0 <= checks.finite_number("dropout", rate) <= 1:
        raise ValueError(f"dropout={rate} is no probability; pass a number from 0 to 1")
    if not rate:
        return None
    return at_rate(float(rate), torch.empty(4, dtype=torch.int32, device="meta") if seed is None else seed)


def _score_options(given: ScoreOptions, batch: int, q: Tensor) -> ScoreOptions:
    checked: dict[str, Any] = {
        name: _per_head(name, value, batch, q) if name in PER_HEAD else _positive(name, value)
        for name, value in zip(given._fields, given, strict=True)
        if value is not None
    }
    return ScoreOptions(**checked)


def _positive(name: str, value: Any) -> float:
    if checks.finite_number(name, value) < 1e-20:
        raise ValueError(f"{name}={value} is too small; pass a positive number, or None to do without")
    return float(value)


def _per_head(name: str, value: Any, batch: int, q: Tensor) -> Tensor:
    heads = q.shape[2]
    checks.tensor(name, value, dtypes=checks.FLOATS, device=q.device)
    checks.shape(name, value, "(q_heads,) or (batch, q_heads)", (heads,), (batch, heads))
    return torch.atleast_2d(value).to(sum_dtype(q))


def _sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    checks.tensor("sinks", sinks, dtypes=checks.FLOATS, device=q.device)
    checks.shape("sinks", sinks, "(q_heads,)", (q.shape[2],))
    return sinks.to(sum_dtype(q))


def _kv_indices(indices: Tensor | None, batch: int, q: Tensor, packed: bool) -> Tensor | None:
    if indices is None:
        return None
    checks.indices("kv_indices", indices, q.device)
    n = indices.shape[-1] if indices.ndim else 1
    if packed:
        lists = max(indices.shape[1], 1) if indices.ndim == 3 else 1
        meaning = "(tokens, n) or (batch, longest q_len or 1, n)"
        checks.shape("kv_indices", indices, meaning, (q.shape[1], n), (batch, lists, n))
    else:
        checks.shape("kv_indices", indices, "(batch, q_len or 1, n)", (batch, q.shape[1], n), (batch, 1, n))
    indices = indices if packed else without_repeats(indices, axes=2)
    checks.at_most("kv_indices", n, "entries in a list", MAX_LENGTH, "split them and use merge")
    if indices.ndim == 2 or indices.shape[1] > 1:
        checks.at_most(
            "q", q.shape[1], "queries with kv_indices of their own", MAX_SELECTING_QUERIES, "split the call"
        )
    return indices


def sum_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32
