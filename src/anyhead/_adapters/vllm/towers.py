"""The attention of vision and audio towers, which vLLM keeps apart from its backends."""

from functools import partial

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MMEncoderAttention

from anyhead._adapters.vllm import precompiling
from anyhead._adapters.vllm.batches import in_vllms_mode, rounded
from anyhead._api.attention import attention, varlen_attention


def take_over(layer: MMEncoderAttention, config: VllmConfig) -> None:
    """The layer stays vLLM's if the user named a backend for towers."""
    multimodal = config.model_config.multimodal_config
    if multimodal is not None and multimodal.mm_encoder_attn_backend is not None:
        return
    if layer.fp8_enabled:
        raise ValueError(
            "mm_encoder_attn_dtype is fp8, which anyhead does not serve; "
            "leave it out, or name a mm_encoder_attn_backend"
        )
    heads, size = (layer.num_heads, layer.num_kv_heads), layer.head_size
    layer._forward_method = partial(in_vllms_mode(_forward), *heads, size, float(layer.scale))
    precompiling.compile_with_the_next(
        precompiling.packed(config, layer.dtype, *heads, size, size, {"scale": float(layer.scale)})
    )


def _forward(
    heads: int,
    kv_heads: int,
    head_size: int,
    scale: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    sequence_lengths: Tensor | None = None,  # repeats cu_seqlens
) -> Tensor:
    """The tensors are (batch, length, heads, head_size), or have the last two axes as one."""
    q = query.view(*query.shape[:2], heads, head_size)
    k, v = (x.view(*x.shape[:2], kv_heads, head_size) for x in (key, value))
    if cu_seqlens is None:
        return attention(q, k, v, scale=scale).view(query.shape)
    longest = _known_to_the_host(max_seqlen)
    return varlen_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens.to(q.device, torch.int32),
        max_q_len=longest, max_kv_len=longest, scale=scale,
    ).view(query.shape)  # fmt: skip


def _known_to_the_host(length: Tensor | int | None) -> int | None:
    if length is None or torch.compiler.is_compiling() or (isinstance(length, Tensor) and not length.is_cpu):
        return None
    return rounded(int(length)) or None  # models give 0 where vLLM's own choice needs no length
