"""The function, and its torch op."""

import math
from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.ggml.shapes import ggml_call
from anyhead._api import checks
from anyhead._api.dispatch.forward import execute
from anyhead._api.dispatch.modes import MODE_SCHEMA, in_mode, mode_for_graph, mode_of_op
from anyhead._api.dispatch.replay import replayed, replayed_untraced
from anyhead._api.dtensor import Sharding, grouped, is_dtensor
from anyhead._api.quantized import Quantized
from anyhead._api.torch_ops.flops import count_as
from anyhead._api.torch_ops.kv_arguments import PAIR_SCHEMA, PairParts
from anyhead._api.torch_ops.library import is_traced, torch_op
from anyhead._api.torch_ops.symbolic import fx_leaf


@fx_leaf
def flash_attn_ext(
    q: Tensor,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    mask: Tensor | None = None,
    *,
    scale: float,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Tensor | None = None,
    n_kv_max: int = 0,
    kv_rows: Tensor | None = None,
) -> Tensor:
    """`ggml_flash_attn_ext`. On a GPU, `q` is rounded to 16 bits unless K or V is fp32, as in llama.cpp.

    Args:
        q: (batch, heads, q_len, head_dim).
        k, v: (batch, kv_heads, kv_len, dim); with `kv_rows`, one pool of (1, kv_heads, rows, dim).
        mask: additive, (mask batches, mask heads, q_len, kv_len). The first two axes repeat like tiles.
        max_bias: if positive, ALiBi: each head multiplies the mask by its slope.
        logit_softcap: 0 is off.
        n_kv_max: if positive, a promise that no row of the mask leaves more keys, so that only those are
            read. A row that breaks it is slower, and still right.
        kv_rows: (batch, kv_len) int32, the pool's row for each column of the mask. Negative is padding.

    Returns:
        (batch, q_len, heads, v_dim) in fp32.
    """
    options = (mask, scale, max_bias, logit_softcap, sinks, n_kv_max, kv_rows)
    checks.no_gradient(q=q, k=k, v=v, mask=mask, sinks=sinks)
    if is_traced(q):
        if is_dtensor(q):
            return _on_shards(q, k, v, options)
        checks.floats(scale=scale, max_bias=max_bias, logit_softcap=logit_softcap)
        checks.not_bools(n_kv_max=n_kv_max)
        return _op(q, *PairParts.of(k, v), *options, *mode_for_graph())
    return replayed_untraced(_run, (q, k, v, *options))


def _on_shards(q: Tensor, k: Any, v: Any, options: tuple[Any, ...]) -> Tensor:
    mask, scale, max_bias, logit_softcap, sinks, n_kv_max, kv_rows = options
    batch, head = "batch", None if max_bias else "head"  # a head's slope follows its place among them all
    rows = (batch, head, None, None)
    operands = {"q": (q, rows), "k": (k, grouped(rows)), "v": (v, grouped(rows))}
    others = {"mask": (mask, rows), "sinks": (sinks, (head,)), "kv_rows": (kv_rows, (batch, None))}
    sharding = Sharding(operands | others, operands)
    numbers = {"scale": scale, "max_bias": max_bias, "logit_softcap": logit_softcap, "n_kv_max": n_kv_max}
    return sharding.joined(flash_attn_ext(**sharding.shards(), **numbers), (batch, None, head, None))


def _run(*arguments: Any) -> Tensor:
    return execute(ggml_call(*arguments))[0]


def _run_op(q: Tensor, *arguments: Any) -> Tensor:
    pair, options = PairParts.leading(arguments[:-2])
    with in_mode(mode_of_op(*arguments[-2:])):
        return replayed(_run, q, *pair.joined(), *options)


def _result_shape(q: Tensor, *arguments: Any) -> Tensor:
    v_dim = PairParts.leading(arguments)[0].v_dim
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v_dim), dtype=torch.float32)


def _flops(q: Tensor, *arguments: Any) -> int:
    pair, (*_, n_kv_max, kv_rows) = PairParts.leading(arguments[:-2])
    keys = pair.k.shape[2] if kv_rows is None else kv_rows.shape[1]
    return 2 * math.prod(q.shape[:3]) * min(n_kv_max or keys, keys) * (q.shape[3] + pair.v_dim)


_op = torch_op(
    f"ggml_flash_attn_ext(Tensor q, {PAIR_SCHEMA}, Tensor? mask, float scale, float max_bias, "
    f"float logit_softcap, Tensor? sinks, SymInt n_kv_max, Tensor? kv_rows, {MODE_SCHEMA}) -> Tensor",
    _run_op,
    _result_shape,
)
count_as(_op, _flops)
