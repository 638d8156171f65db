"""A call before it is checked, and as the flat arguments of a torch op."""

from typing import Any, NamedTuple

from torch import Tensor

from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import Options, window_sides
from anyhead._api.torch_ops.kv_arguments import PAIR_SCHEMA, PairParts
from anyhead._spec.call import Packing

SCHEMA = (
    f"Tensor q, {PAIR_SCHEMA}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_q_len, "
    "SymInt? max_kv_len, bool return_lse, float? scale, bool causal, SymInt? left, SymInt? right, "
    "SymInt? q_offset, Tensor? q_offsets, Tensor? mask, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? kv_lens, Tensor? kv_indices, float dropout, Tensor? seed"
)
ARGUMENT_NAMES = [argument.split()[-1] for argument in SCHEMA.split(",")]


class Request(NamedTuple):
    q: Tensor
    k: KeysOrValues
    v: KeysOrValues
    options: Options
    packing: Packing | None
    seed: Tensor | None  # with dropout


def flattened(request: Request) -> tuple[Any, ...]:
    q, k, v, options, packing, seed = request
    scale, causal, window, offset, *others, return_lse, _ = options
    offsets = (None, offset) if isinstance(offset, Tensor) else (offset, None)
    packed = (None,) * 4 if packing is None else packing
    scoring = (scale, causal, *window_sides(window), *offsets, *others)
    return q, *PairParts.of(k, v), *packed, return_lse, *scoring, seed


def unflattened(q: Tensor, *arguments: Any) -> Request:
    pair, rest = PairParts.leading(arguments)
    return_lse, scale, causal, left, right, offset, offsets, *others, seed = rest[4:]
    options = Options(scale, causal, (left, right), offset if offsets is None else offsets, *others)
    packing = None if rest[0] is None else Packing(*rest[:4])
    k, v = pair.joined()
    return Request(q, k, v, options._replace(return_lse=return_lse), packing, seed)
