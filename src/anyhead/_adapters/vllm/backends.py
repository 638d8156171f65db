"""What anyhead tells vLLM that it serves, and the shape of its caches."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from anyhead._adapters.vllm import caches
from anyhead._adapters.vllm.latent import AnyheadLatentBuilder, AnyheadLatentImpl
from anyhead._adapters.vllm.standard import AnyheadBuilder, AnyheadImpl
from anyhead._spec.call import MAX_HEAD_DIM


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*caches.PLAIN, *caches.FP8]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up among its own

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # other sizes run, but not on the fastest kernels

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # the host's lengths choose between the dense and the packed call

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """vLLM's reasons name neither the value nor the fix."""
        reasons = super().validate_configuration(**layer)
        if not cls.supports_kv_cache_dtype(dtype := layer["kv_cache_dtype"]):
            reasons.append(
                f"kv_cache_dtype is {dtype}; use one of {', '.join(cls.supported_kv_cache_dtypes)}"
            )
        if not cls.supports_block_size(layer["block_size"]):
            reasons.append(f"block_size is {layer['block_size']}; use a multiple of 16")
        return reasons


class AnyheadBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*caches.PLAIN, *caches.FP8, caches.FP8_BY_TOKEN]

    @staticmethod
    def get_impl_cls() -> type[AnyheadImpl]:
        return AnyheadImpl

    @staticmethod
    def get_builder_cls() -> type[AnyheadBuilder]:
        return AnyheadBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """0.36 makes room for each token's scales only if it is asked to."""
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        return replace(spec, state_content_bytes=caches.row_width(spec.head_size, caches.FP8_BY_TOKEN))

    # Only 0.26 asks the following two.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, caches.row_width(head_size, cache_dtype_str)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        # KV connectors take the layout from this setting. With layers, the axes are
        # (layers, pages, heads, page_size, row).
        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


class AnyheadLatentBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type[AnyheadLatentImpl]:
        return AnyheadLatentImpl

    @staticmethod
    def get_builder_cls() -> type[AnyheadLatentBuilder]:
        return AnyheadLatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    # Only 0.26 asks this.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size
