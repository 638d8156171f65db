"""Layers with keys and values of their own: decoder, encoder and cross attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from anyhead._adapters.vllm import caches, precompiling
from anyhead._adapters.vllm.batches import Batch, CacheAttention, in_vllms_mode, without_table
from anyhead._adapters.vllm.images import Images, images_of
from anyhead._adapters.vllm.refusals import check_layer
from anyhead._adapters.vllm.selection import release
from anyhead._api.attention import varlen_attention
from anyhead._api.paged import Paged


@dataclass
class AnyheadMetadata:
    """vLLM sets the last two by these names: for cross attention, and for Gemma 4's full layers."""

    batch: Batch
    slot_mapping: Tensor
    mm_prefix_range: Images | None


class AnyheadBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        for name in layer_names:  # some of vLLM's loaders leave this out
            layers[name].impl.process_weights_after_loading(layers[name].dtype)
        precompiling.compile_layers(self, layer_names)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        # Mixed batches take another call than uniform ones. So do a few tokens that lie in an image.
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> AnyheadMetadata:
        step = common_attn_metadata
        batch = Batch.of(step)
        return AnyheadMetadata(batch, step.slot_mapping, images_of(step, batch))


class AnyheadImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        check_layer(others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name  # the layer binds that one's cache
        self._is_encoder = attn_type in ("encoder", "encoder_only")
        self._window = sliding_window
        self._given = {"alibi_slopes": alibi_slopes, "sinks": sinks}
        self._options: dict[str, Any] = {
            # The right side counts only where a sequence is not causal.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "softcap": float(logits_soft_cap) if logits_soft_cap else None,
            **{
                name: torch.empty(num_heads, dtype=torch.float32)
                for name, x in self._given.items()
                if x is not None
            },
        }
        self._views = caches.KeptViews(self._paged)
        self._attend, self._attend_packed = CacheAttention(), in_vllms_mode(varlen_attention)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        # The kernels read fp32. Copying in place keeps a captured graph right when weights are reloaded.
        for name, values in self._given.items():
            if values is not None:
                self._options[name].copy_(torch.as_tensor(values, dtype=torch.float32).detach())

    def do_kv_cache_update(
        self, layer: Attention, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_encoder and kv_cache.numel():
            k, v = self._cache(layer, kv_cache)
            caches.write((k.pages, v.pages), (key, value), slot_mapping)

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AnyheadMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None or query.element_size() == 1:
            raise NotImplementedError(
                f"{layer.layer_name} has quantised queries or results, which anyhead does not serve in vLLM; "
                "choose another attention backend"
            )
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        batch, options = attn_metadata.batch, self._options
        if self._is_encoder:
            q, k, v, out = (x[: batch.tokens] for x in (query, key, value, output))
            self._attend_packed(
                q, k, v, batch.q_starts, max_q_len=batch.max_q_len, max_kv_len=batch.max_q_len,
                scale=self.scale, out=out, **options,
            )  # fmt: skip
            return output
        # In 0.26 a layer's flag is False even in Gemma 3, and does not mean that it opts out.
        if (images := attn_metadata.mm_prefix_range) and (layer.use_mm_prefix or release() == "0.26"):
            batch, options = images.batch, options | {"window": self._window_in_images(layer, images)}
        self._attend(batch, query, *self._cache(layer, kv_cache), output, scale=self.scale, **options)
        return output

    def calls(self, layer: Attention, builder: AnyheadBuilder) -> list[dict[str, Any]]:
        """This layer's largest calls, on meta tensors."""
        config, spec = builder.vllm_config, builder.kv_cache_spec
        options = {"scale": self.scale, **self._options}
        if self._is_encoder:
            heads = self.num_heads, self.num_kv_heads
            return [precompiling.packed(config, layer.dtype, *heads, self.head_size, self.head_size, options)]
        row = caches.row_width(self.head_size, self.kv_cache_dtype)
        cache = precompiling.pages(config, spec, self.num_kv_heads, row).transpose(1, 2)
        k, v = self._paged(cache, layer._k_scale.to("meta"), layer._v_scale.to("meta"))
        options["causal"] = layer.attn_type == "decoder"
        return precompiling.cached(config, layer.dtype, self.num_heads, k.pages, v.pages, options)

    def _window_in_images(self, layer: Attention, images: Images) -> tuple[int, None] | None:
        if self._window is None:
            return None
        # vLLM drops such a range itself, unless the model's window also holds within it.
        if images.longest > self._window and not layer.mm_prefix_clamp_sliding_window:
            raise NotImplementedError(
                f"a bidirectional range has {images.longest} tokens, but {layer.layer_name} has a window of "
                f"{self._window}; choose another attention backend"
            )
        return self._window - 1, None

    def _cache(self, layer: Attention, kv_cache: Tensor) -> tuple[Paged, Paged]:
        if self.kv_cache_dtype in caches.FP8:
            return self._views.of(kv_cache, layer._k_scale, layer._v_scale)
        return self._views.of(kv_cache)

    def _paged(self, cache: Tensor, k_scale: Any = None, v_scale: Any = None) -> tuple[Paged, Paged]:
        k, v = caches.keys_and_values(cache, self.head_size, self.kv_cache_dtype, k_scale, v_scale)
        return without_table(k), without_table(v)
