"""Sees each layer of a model as it is built, so that none runs another attention unannounced."""

import logging

from torch import nn
from transformers import PreTrainedModel
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention, MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase

from anyhead._adapters.vllm import towers
from anyhead._adapters.vllm.latent import AnyheadLatentImpl
from anyhead._adapters.vllm.standard import AnyheadImpl

logger = logging.getLogger("vllm.anyhead")


def admit(module: nn.Module, config: VllmConfig) -> None:
    if isinstance(module, MMEncoderAttention):
        towers.take_over(module, config)
    elif isinstance(module, PreTrainedModel):
        # "vllm" sends a model's attention back to vLLM's layers.
        if (attention := module.config._attn_implementation) != "vllm":
            name = type(module).__name__
            logger.warning("%s comes from transformers, and keeps its %s attention", name, attention)
    elif isinstance(module, AttentionLayerBase) and not _only_keeps_state(module):
        _check_is_served(module, config)


def _only_keeps_state(layer: nn.Module) -> bool:
    return isinstance(layer, MambaBase) or type(layer).__name__ == "CacheOnlyAttentionLayer"


def _check_is_served(layer: nn.Module, config: VllmConfig) -> None:
    is_ours = isinstance(getattr(layer, "impl", None), AnyheadImpl | AnyheadLatentImpl)
    if not is_ours and config.attention_config.backend_per_kind:  # the user mixes backends
        return
    if not (is_ours and isinstance(layer, Attention | MLAAttention)):
        raise ValueError(
            f"the model or the platform gives {type(layer).__name__} other attention kernels, which anyhead "
            "cannot replace; choose another attention backend"
        )
    if isinstance(layer, Attention) and layer.head_size_v != layer.head_size:
        raise ValueError(
            f"{layer.layer_name} has head_size={layer.head_size} and head_size_v={layer.head_size_v}, but "
            "anyhead's cache in vLLM has one size for both; choose another attention backend"
        )
