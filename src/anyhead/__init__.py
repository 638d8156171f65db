"""Fused attention kernels for PyTorch at any head size."""

from importlib import import_module
from types import ModuleType

from anyhead._interface.attention import attention, explain
from anyhead._interface.cache import write_cache
from anyhead._interface.dispatch import use_kernel
from anyhead._interface.merge import merge
from anyhead._interface.paged import Paged
from anyhead._interface.quantized import Quantized, quantize
from anyhead._interface.varlen import varlen_attention

__all__ = [
    "Paged",
    "Quantized",
    "attention",
    "explain",
    "merge",
    "quantize",
    "use_kernel",
    "varlen_attention",
    "write_cache",
]

_ADAPTERS = ("ggml", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name in _ADAPTERS:  # imported on first use: transformers is an extra, and slow to load
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
