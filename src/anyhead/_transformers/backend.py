"""The function that a model's attention layers call. Its tensors are (batch, heads, seq, dim)."""

from typing import Any

from torch import Tensor, nn

from anyhead._flash_attn.conventions import flash_window
from anyhead._interface.entry import attend
from anyhead._interface.options import Options
from anyhead._interface.quantized import Quantized
from anyhead._interface.repeats import replayed
from anyhead._spec.call import Packing
from anyhead._transformers import latent, masks

Stored = Tensor | Quantized

# They change the result, so passing over them would be silently wrong.
_REFUSED = ("head_mask", "block_indices", "sinks", "block_table")


def forward(
    module: nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    _check_extras(module, extras)
    mask = masks.with_bias(attention_mask, extras.get("position_bias"))
    indices, sinks, packing = extras.get("indices"), extras.get("s_aux"), _packing(extras)
    if packing is not None and mask is not None:
        assert packing.kv_starts is not None
        lengths = (query.shape[2], key.shape[2])
        mask = masks.within_sequences(mask, query.shape[0], packing.q_starts, packing.kv_starts, *lengths)
        packing = None

    # A model's mask, or its choice of keys, holds all that is hidden, a sliding window included.
    causal, window, offset = False, None, None
    if attention_mask is None and indices is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        if size := extras.get("sliding_window"):
            window = flash_window(size) if isinstance(size, tuple) else (size - 1, size - 1)
        if causal and packing is None and query.shape[2] > 1:  # a prefill, perhaps into a longer static cache
            offset = 0

    options = Options(
        query.shape[3] ** -0.5 if scaling is None else float(scaling), causal, window, offset, mask,
        extras.get("softcap"), sinks=None if sinks is None else sinks.float(),
        kv_indices=None if indices is None else indices.int(), dropout=dropout,
    )  # fmt: skip
    if latent.is_on(module):
        out = replayed(_attend, latent.absorbed(module, query), key, value, options, packing)
        return latent.expanded(module, out), None
    return replayed(_attend, query, key, value, options, packing), None


def masked_forward(*args: Any, **extras: Any) -> tuple[Tensor, None]:
    """As in eager attention, only the mask hides keys: these models' `is_causal` cannot be trusted."""
    if extras.get("cu_seq_lens_q") is None:
        extras |= {"is_causal": False, "sliding_window": None}
    return forward(*args, **extras)


def _attend(query: Tensor, key: Stored, value: Stored, options: Options, packing: Packing | None) -> Tensor:
    q = query.transpose(1, 2)
    if packing is None:
        return attend(q, _tokens_first(key, False), _tokens_first(value, False), options)[0]
    out = attend(q.flatten(0, 1), _tokens_first(key, True), _tokens_first(value, True), options, packing)[0]
    return out.view(*q.shape[:3], out.shape[3])


def _tokens_first(x: Stored, packed: bool) -> Stored:
    if isinstance(x, Quantized):
        return Quantized(_tokens_first(x.data, packed), x.format)  # type: ignore[arg-type]
    return x.transpose(1, 2).flatten(0, 1) if packed else x.transpose(1, 2)


def _packing(extras: dict[str, Any]) -> Packing | None:
    q_starts, kv_starts = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if q_starts is None:
        return None
    longest_q = extras.get("max_length_q", extras.get("max_seqlen_q"))
    longest_kv: Any = extras.get("max_length_k", extras.get("max_seqlen_k"))
    if isinstance(kv_starts, dict):  # continuous batching keeps fewer keys for layers with a window
        kind = "sliding_attention" if extras.get("sliding_window") else "full_attention"
        kv_starts, longest_kv = kv_starts[kind], longest_kv[kind]
    hints = [longest if isinstance(longest, int) else None for longest in (longest_q, longest_kv)]
    return Packing(q_starts.int(), (q_starts if kv_starts is None else kv_starts).int(), *hints)


def _check_extras(module: nn.Module, extras: dict[str, Any]) -> None:
    for name in _REFUSED:
        if extras.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passed {name}, which anyhead does not take; load it with 'eager'"
            )
    if extras.get("output_attentions"):
        raise ValueError(
            "output_attentions=True needs the weights, which are never stored; load it with 'eager'"
        )
