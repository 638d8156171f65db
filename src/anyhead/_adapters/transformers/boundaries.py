"""Packed sequences. transformers hands a batch's `cu_seq_lens` to every layer, whatever keys it has."""

import weakref
from functools import cache
from inspect import unwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyhead._adapters.transformers import layers, masks
from anyhead._adapters.transformers.names import PACKING
from anyhead._api.torch_ops.library import is_traced
from anyhead._spec.call import Packing
from anyhead._spec.options import Options

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Boundaries(NamedTuple):
    packing: Packing | None = None
    fit: Tensor | None = None  # whether they describe the layer's tokens, where only the device knows


# Every layer gets the same tensors, so the host waits for a GPU once a pass: at the layer that asked first.
_last_fit: list[tuple["weakref.ref[Tensor]", tuple[int, ...], int, bool]] = []
_last_joined = WeakIdKeyDictionary()  # likewise for each mask, so that the layers also share one copy


def of_layer(
    module: Any, query: Tensor, kv_len: int, mask: Tensor | None, extras: dict[str, Any]
) -> Boundaries:
    """The boundaries that describe this layer's queries and keys, if any do."""
    if extras.get("cu_seq_lens_q") is None:
        if extras.get("cu_seq_lens_k") is not None:
            raise ValueError("cu_seq_lens_k was given to anyhead without cu_seq_lens_q; pass both")
        return Boundaries()
    packing, (batch, _, q_len, _) = _packing(extras), query.shape
    # Continuous batching, and a tower that packs its windows, make them for this very call.
    if extras.get("read_index") is not None or _makes_its_own(module):
        return Boundaries(packing)
    q_starts, kv_starts, sequences = packing.q_starts, packing.kv_starts, len(packing.q_starts) - 1
    assert kv_starts is not None
    if layers.is_in_a_tower(module) or (sequences == batch == 1 and q_len == kv_len):
        return Boundaries()
    is_cross, tokens = layers.is_cross_attention(module), (batch * q_len, batch * kv_len)
    if not is_cross and _is_unreadable(q_starts):
        return Boundaries(packing, _fit(packing, *tokens, extras))
    if not is_cross and (fitting := _if_it_fits(module, packing, *tokens, extras)):
        return Boundaries(fitting)
    if sequences == batch or (not is_cross and mask is not None and masks.separates(mask, q_starts, q_len)):
        return Boundaries()
    reason = (
        "attends to other tokens than its own"
        if is_cross
        else f"has {tokens[0]} queries and {tokens[1]} keys, not {q_starts[-1]} and {kv_starts[-1]}"
    )
    raise ValueError(
        f"cu_seq_lens_q and cu_seq_lens_k pack {sequences} sequences, but {type(module).__name__} {reason}, "
        "so anyhead cannot keep them apart; give each sequence a row of the batch, and leave both out"
    )


def joined(
    module: Any, mask: Tensor, query: Tensor, kv_len: int, unmasked: Options, extras: dict[str, Any]
) -> Tensor | None:
    """The model's mask within the boundaries; or None if the `unmasked` options hide just the same keys."""
    assert unmasked.packing is not None
    q_starts, tokens = unmasked.packing.q_starts, query.shape[0] * query.shape[2]

    def within() -> Tensor:
        apart = unmasked._replace(causal=False, window=None)
        return masks.only(mask, masks.by_position(query, kv_len, apart))

    if _is_unreadable(q_starts) or mask.requires_grad:
        return within()
    given = [x for x in (mask, *map(extras.get, _NAMES[:2])) if x is not None]
    state = (unmasked.causal, unmasked.window, tokens, kv_len, *((id(x), _version(x)) for x in given))
    was, by, found = _last_joined.get(mask, (None, None, None))
    if was != state or by == id(module):
        found = within()
        if found.dtype == torch.bool and q_starts[-1] == tokens:
            found = None if (found == masks.by_position(query, kv_len, unmasked)).all() else found
        _last_joined[mask] = state, id(module), found
    return found


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def packs_for_flash(module: Any) -> bool:
    """Whether this is a tower's layer that passes the boundaries of its windows to flash attention."""
    words = _words_of(module.__class__)
    return "is_flash_attention_requested" in words and "cu_seqlens" in words


def let_pack(module: Any) -> None:
    module.config._attn_implementation_internal = PACKING
    if _without_the_texts not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_without_the_texts, with_kwargs=True)


def _without_the_texts(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The text's boundaries would collide with the tower's own."""
    return args, {name: value for name, value in kwargs.items() if name not in _NAMES}


def _makes_its_own(module: Any) -> bool:
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return _passes_its_own(type(module), name == PACKING)


@torch.compiler.assume_constant_result
def _passes_its_own(kind: type, counts_as_flash: bool) -> bool:
    """A layer that passes them only to flash attention hands any other backend those of the text."""
    words = _words_of(kind)
    if "cu_seqlens" not in words or "cu_seq_lens_q" not in words:
        return False
    return counts_as_flash or not any("flash_attention" in word for word in words)


@cache
def _words_of(kind: Any) -> frozenset[str]:
    """The parameters of a layer's `forward`, and the names and keywords that it uses."""
    code = getattr(unwrap(getattr(kind, "forward", len)), "__code__", None)
    if code is None:
        return frozenset()
    constants = [x for listed in code.co_consts for x in (listed if isinstance(listed, tuple) else (listed,))]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return frozenset(
        x for x in (*parameters, *code.co_names, *constants) if isinstance(x, str) and " " not in x
    )


def _fit(packing: Packing, queries: int, keys: int, extras: dict[str, Any]) -> Tensor:
    """Whether the boundaries cover the layer's tokens, or all but the padding at their end."""
    q_starts, kv_starts, positions = packing.q_starts, packing.kv_starts, extras.get("position_ids")
    assert kv_starts is not None
    fit = (q_starts[-1] == queries) & (kv_starts[-1] == keys)
    # Tokens left over may also be a model's own, put in front. Then positions do not begin again here.
    if positions is not None and positions.numel() == queries == keys and len(q_starts) > 2:
        firsts = positions.flatten()[q_starts[:-1].clamp(0, queries - 1)]
        fit = fit | ((q_starts[-1] < queries) & (kv_starts[-1] == q_starts[-1]) & (firsts == firsts[0]).all())
    return fit & (q_starts[0] == 0) & (kv_starts[0] == 0)


def _if_it_fits(
    module: Any, packing: Packing, queries: int, keys: int, extras: dict[str, Any]
) -> Packing | None:
    """With one tensor for equal boundaries, which spares the backward pass its copies without NaN."""
    starts, kv_starts = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    versions = _version(starts), _version(kv_starts) if isinstance(kv_starts, Tensor) else 0
    state = (queries, keys, id(kv_starts), id(extras.get("position_ids")), *versions)
    known = [
        same for last, was, by, same in _last_fit if last() is starts and was == state and by != id(module)
    ]
    if not known or starts.is_cpu:
        if not _fit(packing, queries, keys, extras):
            _last_fit.clear()
            return None
        assert packing.kv_starts is not None
        known = [packing.q_starts.equal(packing.kv_starts)]
        _last_fit[:] = [(weakref.ref(starts), state, id(module), known[0])]
    return packing._replace(kv_starts=packing.q_starts) if known[0] else packing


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
