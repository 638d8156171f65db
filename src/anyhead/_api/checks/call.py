"""The one check of a call's arguments, which describes them as a `Call`."""

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.lengths import check_lengths, is_readable
from anyhead._api.checks.operands import KeysOrValues, check_agreement, check_queries, source_of
from anyhead._api.checks.options import build_call
from anyhead._api.checks.out import check_out
from anyhead._api.paged import Paged
from anyhead._spec.call import MAX_ROWS, Call, Packing
from anyhead._spec.options import Options


def checked_call(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, reads_lengths: bool = True
) -> Call:
    call = _dense(q, k, v, options) if options.packing is None else _packed(q, k, v, options, options.packing)
    if reads_lengths and is_readable(call.q):
        check_lengths(call)
    return call


def _dense(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> Call:
    check_queries(q, "batch", "q_len", "q_heads", "head_dim")
    keys = source_of("k", k, q.device, "batch", "kv_len", "kv_heads", "head_dim")
    values = source_of("v", v, q.device, "batch", "kv_len", "kv_heads", "v_dim")
    check_agreement(q, k, v, q.shape[0])
    check_out(q, k, v, options)
    return build_call(q, keys, values, options, None)


def _packed(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, given: Packing) -> Call:
    check_queries(q, "tokens", "q_heads", "head_dim")
    _check_starts("cu_seqlens_q", given.q_starts, q.device)
    planes = len(given.q_starts) * q.shape[1]
    checks.at_most("cu_seqlens_q", planes, "offsets × q_heads", MAX_ROWS, "split the call")
    cached = isinstance(k, Paged) or (given.kv_starts is None and len(getattr(k, "shape", ())) == 4)
    axes = ("batch", "kv_len", "kv_heads") if cached else ("tokens", "kv_heads")
    keys, values = source_of("k", k, q.device, *axes, "head_dim"), source_of("v", v, q.device, *axes, "v_dim")
    check_agreement(q, k, v, len(given.q_starts) - 1 if cached else None)
    check_out(q, k, v, options)

    kv_starts = given.kv_starts
    if cached and kv_starts is not None:
        raise ValueError("cu_seqlens_k is given, but k is Paged; pass the lengths as kv_lens instead")
    if cached and options.kv_lens is None:
        raise ValueError(
            f"kv_lens is None, but k is a cache of shape {tuple(k.shape)}; pass each sequence's length"
        )
    if kv_starts is not None:
        _check_starts("cu_seqlens_k", kv_starts, q.device)
        checks.shape("cu_seqlens_k", kv_starts, "like cu_seqlens_q", tuple(given.q_starts.shape))
    elif not cached:
        if keys.length != len(q):
            raise ValueError(f"cu_seqlens_k is None, but k has {keys.length} tokens and q {len(q)}; pass it")
        kv_starts = given.q_starts
    max_q_len = None if given.max_q_len is None else checks.integer("max_q_len", given.max_q_len, 0)
    max_kv_len = None if given.max_kv_len is None else checks.integer("max_kv_len", given.max_kv_len, 0)
    packing = Packing(given.q_starts, kv_starts, max_q_len, max_kv_len)
    call = build_call(q[None], keys, values, options, packing)
    # Whoever passes such a mask most likely means its columns as the packed keys.
    if call.mask_by_token and not cached and call.batch > 1 and options.mask is not None:
        if options.mask.shape[-1:] == (keys.length,) != (1,):
            raise ValueError(
                f"mask has a column for each of all {keys.length} packed keys, but its columns count within "
                "each sequence; give it as many as the longest sequence has"
            )
    return call


def _check_starts(name: str, starts: Tensor, device: torch.device) -> None:
    checks.indices(name, starts, device)
    if starts.ndim != 1 or len(starts) == 0:
        raise ValueError(f"{name} has shape {tuple(starts.shape)}; make it (batch + 1,), starting with 0")
