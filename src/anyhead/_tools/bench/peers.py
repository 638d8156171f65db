"""PyTorch's and FlashAttention-3's ways to do the same work, each in its best case."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from anyhead._adapters.adoption.stand_ins import stands_in_for
from anyhead._tools.bench.patterns import RULES
from anyhead._tools.bench.rows import Row

_GPU_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_CPU_BACKENDS = {"SDPA": SDPBackend.FLASH_ATTENTION}
_FA3_BUILDS = ("flash_attn_interface", "fa3_fwd_interface")  # the second has no backward pass
_MAX_STORED_SCORES = 2**28
REFUSALS = (RuntimeError, ImportError)


class Peer(NamedTuple):
    name: str
    attend: Callable[..., Tensor]  # takes Q, K and V in anyhead's layout
    causal: bool = False


def peers_for(row: Row, mask: Tensor | None, dtype: torch.dtype, device: torch.device) -> list[Peer]:
    """With fewer queries than keys they run unmasked, which is little more work and their fastest path."""
    causal = row.causal and row.q_len == row.kv_len
    entries = mask
    if mask is not None and mask.dtype == torch.bool:  # or SDPA would convert it at every call
        entries = torch.where(mask, 0, -torch.inf).to(dtype)
    backends = _GPU_BACKENDS if device.type == "cuda" else _CPU_BACKENDS
    peers = [
        Peer(name, partial(_sdpa, backend, causal, entries), causal) for name, backend in backends.items()
    ]
    if row.q_len < row.kv_len and row.q_heads > row.kv_heads:
        peers += [Peer(f"{peer.name} folded", partial(_folded, peer.attend)) for peer in peers]
    if row.q_len < row.kv_len and row.batch * row.q_heads * row.q_len * row.kv_len <= _MAX_STORED_SCORES:
        peers.append(Peer("cuBLAS" if device.type == "cuda" else "BLAS", partial(_folded, _two_products)))
    if mask is not None and device.type == "cuda" and not row.dropout:
        peers.append(Peer("Flex", _flex(row, mask)))
    builds = _FA3_BUILDS[stands_in_for("flash_attn_3") : 1 if row.backward else 2]  # that would be anyhead
    build = next(filter(find_spec, builds), None)
    if build and mask is None and device.type == "cuda" and not row.dropout:
        peers.append(Peer("FA3", _fa3(build, row, causal), causal))
    return peers


def _fa3(build: str, row: Row, causal: bool) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """It chooses its own splits. Of a latent head, it takes the part that is also V separately."""
    options = {"causal": causal, "softmax_scale": row.head_dim**-0.5, "num_splits": int(row.backward)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        function = import_module(build).flash_attn_func
        if row.v_in_k:
            out = function(q[..., row.v_dim :], k[..., row.v_dim :], v, qv=q[..., : row.v_dim], **options)
        else:
            out = function(q, k, v, **options)
        return out if isinstance(out, Tensor) else out[0]  # early releases give lse too

    return attend


def _flex(row: Row, mask: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Compiled FlexAttention. It gets the pattern as a rule, and its block mask is made in advance."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    options: dict[str, Any] = {"score_mod": lambda score, batch, head, query, key: score + mask[query, key]}
    if rule := RULES.get(row.pattern):
        length = row.kv_len
        blocks = create_block_mask(
            lambda batch, head, query, key: rule(query, key, length), None, None, length, length, mask.device
        )
        options = {"block_mask": blocks}
    torch.compiler.reset()  # past its limit of recompilations it would run uncompiled
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda *qkv: compiled(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def _sdpa(
    backend: SDPBackend,
    causal: bool,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def _folded(attend: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The GQA group as more queries, so that K and V are read once. The result keeps its head axes apart."""
    out = attend(q.unflatten(2, (k.shape[2], -1)).transpose(2, 3).flatten(1, 2), k, v)
    return out.unflatten(1, (q.shape[1], -1)).transpose(2, 3)


def _two_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)
