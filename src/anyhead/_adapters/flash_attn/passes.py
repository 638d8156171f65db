"""flash-attn's two passes by themselves. Libraries of ring attention call these, outside autograd."""

from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.flash_attn.conventions import NAMES, score_options, training_options, varlen_options
from anyhead._api import checks
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.modes import current_mode
from anyhead._api.renaming import with_names
from anyhead._api.torch_ops.attention import gradients_of, through_op
from anyhead._spec.dropout import draw_seed
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options, from_keywords

Forward = tuple[Tensor, Tensor, Tensor, Tensor]  # the result, lse, an empty tensor, and dropout's seed


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:  # fmt: skip
    scoring = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _forward(q, k, v, _options(scoring, dropout_p, False, return_softmax))


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1,
    window_size_right: int = -1, softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    return_softmax: bool = False, block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False,
) -> Forward:  # fmt: skip
    for name, value in {"block_table": block_table, "leftpad_k": leftpad_k}.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given to a pass by itself; call flash_attn_with_kvcache")
    checks.flag("zero_tensors", zero_tensors)  # every row is written either way
    scoring = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(
        scoring, dropout_p, False, return_softmax, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    )
    out, lse, *rest = _forward(q, k, v, options._replace(kv_lens=seqused_k))
    return out[0], lse[0], rest[0], rest[1]


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor, dk: Tensor,
    dv: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may cover more keys than `k` has."""
    scoring = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(scoring, dropout_p, deterministic, False)
    return _backward(
        (q, k, v), (dq, dk, dv), options, Upstream(out, softmax_lse, dout, None, True), rng_state
    )


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor, dk: Tensor,
    dv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    checks.flag("zero_tensors", zero_tensors)
    scoring = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(
        scoring, dropout_p, deterministic, False, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    )
    upstream = Upstream(out[None], softmax_lse[None], dout[None], None, True)
    return _backward((q, k, v), (dq, dk, dv), options, upstream, rng_state)[0]


def _options(
    scoring: tuple[Any, ...], dropout_p: float, deterministic: bool, of_softmax: bool, *packing: Any
) -> Options:
    keywords = score_options(*scoring) | training_options(dropout_p, deterministic, of_softmax)
    if packing:
        keywords |= varlen_options(*packing[2:]) | {"cu_seqlens_q": packing[0], "cu_seqlens_k": packing[1]}
    return from_keywords(**keywords | {"return_lse": True})


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Forward:
    seed = draw_seed(q.device) if options.dropout else None
    with torch.no_grad():
        out, lse = with_names(NAMES, through_op, q, k, v, options._replace(seed=seed))
    return out, lse, q.new_empty(0), q.new_empty(0, dtype=torch.int32) if seed is None else seed


def _backward(
    operands: tuple[Tensor, ...],
    to: tuple[Tensor, ...],
    options: Options,
    upstream: Upstream,
    seed: Tensor | None,
) -> Tensor:
    """Gives each row's out · dout."""
    (q, k, v), (out, lse, out_grad, *_) = operands, upstream
    rows = (*(1,) * (4 - q.ndim), *q.shape[:-1])
    for name, x in (("out", out), ("dout", out_grad)):
        checks.shape(name, x, "like the forward pass's result", (*rows, v.shape[-1]))
    checks.shape("softmax_lse", lse, "like the forward pass's", (rows[0], rows[2], rows[1]))
    for name, gradient, x in zip(("dq", "dk", "dv"), to, operands, strict=True):
        checks.tensor(name, gradient, dtypes=checks.FLOATS, device=x.device)
        checks.shape(name, gradient, f"like {name[1]}", tuple(x.shape))
    if options.dropout and seed is None:
        raise ValueError(f"rng_state is None, but dropout_p={options.dropout}; pass the forward pass's")
    upstream = upstream._replace(out=out.to(q.dtype), lse=lse.to(sum_dtype(q)), out_grad=out_grad.to(q.dtype))
    options = options._replace(seed=seed if options.dropout else None)
    with torch.no_grad():
        found = with_names(NAMES, gradients_of, q, k, v, options, upstream, current_mode(), False)
        for gradient, own in zip(to, found, strict=False):
            gradient.copy_(own)
        return (out * out_grad).sum(3, dtype=torch.float32).mT
