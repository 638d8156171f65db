"""Runs the kernels on a layer's tensors, which are (batch, heads, seq, dim). Results have tokens first."""

import math

from torch import Tensor

from anyhead._adapters.transformers.encoded import Encoded, plain
from anyhead._api.dispatch.replay import replayed
from anyhead._api.entry import attend
from anyhead._api.quantized import Quantized
from anyhead._spec.options import Options

Stored = Tensor | Quantized


def run(query: Tensor, key: Tensor | Encoded, value: Tensor | Encoded, options: Options) -> Tensor:
    if isinstance(key, Tensor) and isinstance(value, Tensor):
        return replayed(_attend, query, key, value, options)
    # Neither a softcap nor dropout can do without the mean.
    if isinstance(key, Encoded) and key.is_centred and options.score.softcap is not None:
        key = key.decoded()
    if options.dropout:
        value = plain(value)
    return _run_encoded(query, key, value, options)


def _run_encoded(query: Tensor, key: Tensor | Encoded, value: Tensor | Encoded, options: Options) -> Tensor:
    (k, key_basis), (v, value_basis) = (
        (x.stored, x.basis) if isinstance(x, Encoded) else (x, None) for x in (key, value)
    )
    if key_basis is None and value_basis is None:
        return replayed(_attend, query, k, v, options)
    q = query if key_basis is None else key_basis.query(query)
    sinks, share = options.sinks, None
    if sinks is None and options.mask is None and options.kv_indices is None:
        out = replayed(_attend, q, k, v, options).transpose(1, 2)
    else:  # a row's weights may add up to less than 1
        out, lse = _attend_with_lse(q, k, v, options._replace(sinks=None, return_lse=True))
        if sinks is None:
            share = lse != -math.inf
        else:
            assert options.scale is not None
            lse = lse if key_basis is None else lse + key_basis.shift(query) * options.scale
            share = (lse - sinks[:, None, None]).sigmoid()
    result = out if value_basis is None else value_basis.restored(out)
    result = result if share is None else result * share
    return result.transpose(1, 2).to(out.dtype).contiguous()


def _attend(query: Tensor, key: Stored, value: Stored, options: Options) -> Tensor:
    q = query.transpose(1, 2)
    if options.packing is None:
        return attend(q, _tokens_first(key, False), _tokens_first(value, False), options)[0]
    out = attend(q.flatten(0, 1), _tokens_first(key, True), _tokens_first(value, True), options)[0]
    return out.view(*q.shape[:3], out.shape[3])


def _attend_with_lse(query: Tensor, key: Stored, value: Stored, options: Options) -> tuple[Tensor, Tensor]:
    """Both with heads first, and four axes."""
    packed, (batch, heads, q_len, _) = options.packing is not None, query.shape
    q = query.transpose(1, 2)
    out, lse = attend(
        q.flatten(0, 1) if packed else q,
        _tokens_first(key, packed),
        _tokens_first(value, packed),
        options,
    )
    assert lse is not None
    lse = lse.reshape(heads, batch, q_len).transpose(0, 1) if packed else lse
    return out.view(batch, q_len, heads, out.shape[3]).transpose(1, 2), lse[..., None]


def _tokens_first(x: Stored, packed: bool) -> Stored:
    if isinstance(x, Quantized):
        return Quantized(_tokens_first(x.data, packed), x.format)  # type: ignore[arg-type]
    return x.transpose(1, 2).flatten(0, 1) if packed else x.transpose(1, 2)
