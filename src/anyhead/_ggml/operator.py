"""The function, and its torch op."""

from typing import Any

import torch
from torch import Tensor

from anyhead._ggml.shapes import ggml_call
from anyhead._interface import checks
from anyhead._interface.dispatch import execute
from anyhead._interface.library import is_traced, torch_op
from anyhead._interface.modes import MODE_SCHEMA, in_mode, mode_for_graph, mode_of_op
from anyhead._interface.op_arguments import PAIR_SCHEMA, PairParts
from anyhead._interface.quantized import Quantized
from anyhead._interface.repeats import replayed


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
        checks.floats(scale=scale, max_bias=max_bias, logit_softcap=logit_softcap)
        checks.not_bools(n_kv_max=n_kv_max)
        return _op(q, *PairParts.of(k, v), *options, *mode_for_graph())
    return replayed(_run, q, k, v, *options)


def _run(*arguments: Any) -> Tensor:
    return execute(ggml_call(*arguments))[0]


def _run_op(q: Tensor, *arguments: Any) -> Tensor:
    pair, options = PairParts.leading(arguments[:-2])
    with in_mode(mode_of_op(*arguments[-2:])):
        return replayed(_run, q, *pair.joined(), *options)


def _result_shape(q: Tensor, *arguments: Any) -> Tensor:
    v_dim = PairParts.leading(arguments)[0].v_dim
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v_dim), dtype=torch.float32)


_op = torch_op(
    f"ggml_flash_attn_ext(Tensor q, {PAIR_SCHEMA}, Tensor? mask, float scale, float max_bias, "
    f"float logit_softcap, Tensor? sinks, SymInt n_kv_max, Tensor? kv_rows, {MODE_SCHEMA}) -> Tensor",
    _run_op,
    _result_shape,
)
