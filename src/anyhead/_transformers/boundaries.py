"""Packed sequences. transformers hands a batch's `cu_seq_lens` to every layer, whatever keys it has."""

import weakref
from inspect import signature, unwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyhead._interface.library import is_traced
from anyhead._spec.call import Packing
from anyhead._transformers import layers, masks
from anyhead._transformers.names import PACKING

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Boundaries(NamedTuple):
    packing: Packing | None = None
    fit: Tensor | None = None  # whether they describe the layer's tokens, where only the device knows


class _Read(NamedTuple):
    starts: "weakref.ref[Tensor]"
    version: int
    ends: tuple[int, int]


_last_read: dict[str, _Read] = {}


def of_layer(
    module: Any, query: Tensor, kv_len: int, mask: Tensor | None, extras: dict[str, Any]
) -> Boundaries:
    """The boundaries that describe this layer's queries and keys, if any do."""
    if extras.get("cu_seq_lens_q") is None:
        if extras.get("cu_seq_lens_k") is not None:
            raise ValueError("cu_seq_lens_k was given to anyhead without cu_seq_lens_q; pass both")
        return Boundaries()
    packing, (batch, _, q_len, _) = _packing(extras), query.shape
    assert packing.kv_starts is not None
    # Continuous batching, and a tower that packs its windows, make them for this very call.
    if extras.get("read_index") is not None or _makes_its_own(module):
        return Boundaries(packing)
    if layers.is_in_a_tower(module):
        return Boundaries()

    is_cross = layers.is_cross_attention(module)
    q_starts, kv_starts = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    kv_starts = kv_starts if isinstance(kv_starts, Tensor) else packing.kv_starts if kv_starts else q_starts
    if not is_cross and _is_unreadable(q_starts):
        fit = (q_starts[-1] == batch * q_len) & (kv_starts[-1] == batch * kv_len)
        return Boundaries(packing, fit & (q_starts[0] == 0) & (kv_starts[0] == 0))
    wanted = (0, batch * q_len), (0, batch * kv_len)
    if not is_cross and (_ends("q", q_starts), _ends("k", kv_starts)) == wanted:
        return Boundaries(packing)
    sequences = len(q_starts) - 1
    if sequences == batch or (not is_cross and mask is not None and masks.separates(mask, q_starts, q_len)):
        return Boundaries()
    reason = (
        "attends to other tokens than its own"
        if is_cross
        else f"has {batch * q_len} queries and {batch * kv_len} keys, not {q_starts[-1]} and {kv_starts[-1]}"
    )
    raise ValueError(
        f"cu_seq_lens_q and cu_seq_lens_k pack {sequences} sequences, but {type(module).__name__} {reason}, "
        "so anyhead cannot keep them apart; give each sequence a row of the batch, and leave both out"
    )


def packs_for_flash(module: nn.Module) -> bool:
    """Whether this is a tower's layer that passes the boundaries of its windows to flash attention."""
    method = unwrap(type(module).forward)
    names = getattr(getattr(method, "__code__", None), "co_names", ())
    return "is_flash_attention_requested" in names and "cu_seqlens" in signature(method).parameters


def let_pack(module: Any) -> None:
    module.config._attn_implementation_internal = PACKING
    if not vars(module).get("anyhead_packs"):
        module.anyhead_packs = True
        module.register_forward_pre_hook(_without_the_texts, with_kwargs=True)


def _without_the_texts(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The text's boundaries would collide with the tower's own."""
    return args, {name: value for name, value in kwargs.items() if name not in _NAMES}


def _makes_its_own(module: Any) -> bool:
    if type(module).__name__ == "Cosmos3EdgeVisionAttention":  # it passes them to every backend
        return True
    return getattr(module, "anyhead_packs", False)


def _packing(extras: dict[str, Any]) -> Packing:
    q_starts, kv_starts = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    longest_q = extras.get("max_length_q", extras.get("max_seqlen_q"))
    longest_kv: Any = extras.get("max_length_k", extras.get("max_seqlen_k"))
    if isinstance(kv_starts, dict):  # continuous batching keeps fewer keys for layers with a window
        kind = "sliding_attention" if extras.get("sliding_window") else "full_attention"
        kv_starts, longest_kv = kv_starts[kind], longest_kv[kind]
    hints = [longest if isinstance(longest, int) else None for longest in (longest_q, longest_kv)]
    return Packing(q_starts.int(), (q_starts if kv_starts is None else kv_starts).int(), *hints)


def _is_unreadable(starts: Tensor) -> bool:
    return (
        is_traced(starts) or starts.is_meta or (starts.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _ends(side: str, starts: Tensor) -> tuple[int, int]:
    """Every layer gets the same tensor, so the host waits for a GPU once a batch."""
    version = 0 if starts.is_inference() else starts._version
    read = _last_read.get(side)
    if starts.is_cpu or read is None or read.starts() is not starts or read.version != version:
        values = starts.tolist()
        _last_read[side] = read = _Read(weakref.ref(starts), version, (values[0], values[-1]))
    return read.ends
