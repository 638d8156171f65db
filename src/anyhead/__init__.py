"""Fused attention kernels for PyTorch at any head size."""

import importlib as _importlib
import types as _types

from anyhead._adapters.adoption.start import adopt
from anyhead._adapters.adoption.start import offer_backends as _offer_backends
from anyhead._adapters.flex.function import flex_attention
from anyhead._adapters.sdpa.function import scaled_dot_product_attention
from anyhead._adapters.sdpa.override import override_sdpa
from anyhead._api.attention import attention, varlen_attention
from anyhead._api.cache import write_cache
from anyhead._api.dispatch.modes import batch_invariant, use_kernel
from anyhead._api.explanation import explain
from anyhead._api.merge import merge
from anyhead._api.paged import Paged
from anyhead._api.precompiling import precompile
from anyhead._api.quantized import Quantized, quantize

__version__ = "0.1.0"
__all__ = [
    "Paged",
    "Quantized",
    "adopt",
    "attention",
    "batch_invariant",
    "explain",
    "flex_attention",
    "merge",
    "override_sdpa",
    "precompile",
    "quantize",
    "scaled_dot_product_attention",
    "use_kernel",
    "varlen_attention",
    "write_cache",
]

_ADAPTERS = ("distributed", "flash_attn", "ggml", "transformers")
_offer_backends()


def __getattr__(name: str) -> _types.ModuleType:
    if name in _ADAPTERS:  # imported on first use: transformers is an extra, and slow to load
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
