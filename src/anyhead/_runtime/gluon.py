"""Gluon is experimental: every name taken from it, and all that differs between releases, is here."""

from typing import Any

from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from anyhead._runtime.releases import blamed_on_triton

__all__ = [
    "GluonASTSource",
    "TensorDescriptor",
    "barrier",
    "constexpr_function",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma_v2",
    "reinterpret",
    "tensor_map",
    "tma_load",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

with blamed_on_triton("to give a function of Gluon"):
    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
    _buffer = gl.shared_memory_descriptor
    reinterpret = getattr(_buffer, "reinterpret", None) or _buffer._reinterpret
_UNUSED_ARGUMENTS = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)


def tensor_map(descriptor: Any, encoding: Any) -> Any:
    """A descriptor as the GPU takes it."""
    return make_tensordesc_arg(descriptor, encoding, *_UNUSED_ARGUMENTS)[0]
