"""Fused attention kernels for PyTorch at any head size."""

import importlib as _importlib
import types as _types

from anyhead._interface.attention import attention
from anyhead._interface.cache import write_cache
from anyhead._interface.explanation import explain
from anyhead._interface.merge import merge
from anyhead._interface.modes import batch_invariant, use_kernel
from anyhead._interface.paged import Paged
from anyhead._interface.quantized import Quantized, quantize
from anyhead._interface.varlen import varlen_attention
from anyhead._sdpa.function import scaled_dot_product_attention
from anyhead._sdpa.override import override_sdpa

__version__ = "0.1.0"
__all__ = [
    "Paged",
    "Quantized",
    "attention",
    "batch_invariant",
    "explain",
    "merge",
    "override_sdpa",
    "quantize",
    "scaled_dot_product_attention",
    "use_kernel",
    "varlen_attention",
    "write_cache",
]

_ADAPTERS = ("distributed", "flash_attn", "ggml", "transformers")


def __getattr__(name: str) -> _types.ModuleType:
    if name in _ADAPTERS:  # imported on first use: transformers is an extra, and slow to load
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
