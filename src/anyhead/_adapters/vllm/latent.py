"""Latent attention. Short queries attend to the cache as it is stored, and long ones to its expansion."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

from anyhead._adapters.vllm import caches, expansion, precompiling
from anyhead._adapters.vllm.batches import Batch, CacheAttention, in_vllms_mode, without_table
from anyhead._adapters.vllm.prefill_slot import keep_other_prefill_out
from anyhead._adapters.vllm.refusals import check_layer
from anyhead._api.attention import varlen_attention
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized

# Expanding a key costs as much as 170 queries save by it in DeepSeek-V3, and 400 in GLM 4.7 Flash.
_MOST_ABSORBED_QUERIES = 128


class _Views(NamedTuple):
    k: Paged
    v: Paged
    halves: tuple[caches.Pages, caches.Pages]  # the latent, and the rotary key


class AnyheadLatentBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._decoding_len = precompiling.decoding_len(vllm_config)
        self.reorder_batch_threshold = max(_MOST_ABSORBED_QUERIES, self._decoding_len)
        # vLLM sets memory aside for the expansion of this many keys.
        self.most_keys = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)
        precompiling.compile_layers(self, layer_names)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        step = common_attn_metadata
        count = self._absorbed_count(step)
        absorbed = pieces = None
        if count:
            absorbed = Batch.of(step, None if count == step.num_reqs else count)
        if count < step.num_reqs:
            pieces = expansion.pieces_of(step, count, self.kv_cache_spec.block_size, self.most_keys)
        return MLACommonMetadata(
            num_reqs=step.num_reqs, max_query_len=step.max_query_len, max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens, query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping, num_decodes=count, num_prefills=step.num_reqs - count,
            num_decode_tokens=absorbed.tokens if absorbed else 0, decode=absorbed, prefill=pieces,
        )  # fmt: skip

    def _absorbed_count(self, step: CommonAttentionMetadata) -> int:
        """How many sequences, from the first on, attend to the cache as it is stored."""
        is_short = step.max_query_len <= self.reorder_batch_threshold
        # The two ways round differently, so batch invariance allows only one.
        if is_short or envs.VLLM_BATCH_INVARIANT or step.causal is not True:
            return step.num_reqs
        q_lens = np.diff(step.query_start_loc_cpu.numpy()[: step.num_reqs + 1])
        # Expanding needs a sequence's length on the host, which may not know it while drafts are checked.
        decoding = np.flatnonzero((q_lens > 0) & (q_lens <= self._decoding_len))
        return int(max(np.argmax(q_lens > self.reorder_batch_threshold), decoding.max(initial=-1) + 1))


class AnyheadLatentImpl(MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: nn.Module,
        **others: Any,
    ) -> None:
        check_layer(others)
        keep_other_prefill_out(get_current_vllm_config().attention_config)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_lora_rank, self.qk_rope_head_dim = kv_lora_rank, qk_rope_head_dim
        self.qk_nope_head_dim, self.qk_head_dim, self.v_head_dim = qk_nope_head_dim, qk_head_dim, v_head_dim
        self.kv_b_proj = kv_b_proj
        self._views = caches.KeptViews(self._views_of)
        self._attend, self._attend_packed = CacheAttention(), in_vllms_mode(varlen_attention)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says only that the scale is 1
    ) -> None:
        if kv_cache.numel():
            new = kv_c_normed[:, None], k_pe if k_pe.ndim == 3 else k_pe[:, None]
            caches.write(self._views.of(kv_cache, k_scale).halves, new, slot_mapping.flatten())

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        cache: Tensor,
        metadata: MLACommonMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        k, v, _ = self._views.of(cache, layer._k_scale)
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        self._attend(metadata.decode, q, k, v, out, scale=self.scale)
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        metadata: MLACommonMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """The new tokens are in the cache by now, so they are read from there with their context."""
        if output_scale is not None:
            raise NotImplementedError("output_scale is given, but anyhead does not quantise its result")
        pages = self._views.of(cache, k_scale).k.pages

        def attend(piece: expansion.Piece, **results: Any) -> Any:
            return self._attend_packed(
                q[piece.tokens], *self._expanded(pages, piece, q.dtype), piece.q_starts, piece.kv_starts,
                max_q_len=piece.max_q_len, max_kv_len=piece.max_kv_len, q_offset=piece.q_offset,
                causal=True, scale=self.scale, **results,
            )  # fmt: skip

        expansion.run(metadata.prefill, attend, output.view(-1, self.num_heads, self.v_head_dim))

    def calls(self, layer: MLAAttention, builder: AnyheadLatentBuilder) -> list[dict[str, Any]]:
        """This layer's largest calls, on meta tensors."""
        config, heads = builder.vllm_config, self.num_heads
        dtype, options = config.model_config.dtype, {"scale": self.scale, "causal": True}
        cache = precompiling.pages(config, builder.kv_cache_spec, 1, self.head_size)[:, :, 0]
        k, v, _ = self._views_of(cache, layer._k_scale.to("meta"))
        return [
            *precompiling.cached(config, dtype, heads, k.pages, v.pages, options),
            precompiling.packed(config, dtype, heads, heads, self.qk_head_dim, self.v_head_dim, options),
        ]

    def _expanded(self, pages: Any, piece: expansion.Piece, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        rows = pages[piece.pages, piece.rows]
        rows = rows.dequantize(dtype) if isinstance(rows, Quantized) else rows.to(dtype)
        latent, rotary = rows.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        heads = self.kv_b_proj(latent[:, 0].contiguous())[0].unflatten(-1, (self.num_heads, -1))
        k = heads.new_empty(*heads.shape[:2], self.qk_head_dim)
        k[..., : self.qk_nope_head_dim] = heads[..., : self.qk_nope_head_dim]
        k[..., self.qk_nope_head_dim :] = rotary
        return k, heads[..., self.qk_nope_head_dim :]

    def _views_of(self, cache: Tensor, scale: Tensor) -> _Views:
        pages = caches.pages_of(cache[:, :, None], self.kv_cache_dtype, scale)
        latent, rotary = pages[..., : self.kv_lora_rank], pages[..., self.kv_lora_rank :]
        return _Views(without_table(pages), without_table(latent), (latent, rotary))
