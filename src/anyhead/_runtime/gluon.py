"""Gluon is experimental, so every name taken from it passes through here."""

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from anyhead._runtime import compat
from anyhead._runtime.compiler import CompileOptions
from anyhead._runtime.releases import blamed_on_triton
from anyhead._spec.target import thread_registers

__all__ = [
    "GluonASTSource",
    "TensorDescriptor",
    "barrier",
    "constexpr_function",
    "cp_async",
    "cp_async_arrive",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma_v2",
    "reinterpret",
    "resident_options",
    "tma_load",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

with blamed_on_triton("to give a function of Gluon"):
    GluonASTSource = compat.gluon_source()
    barrier, tma_load, reinterpret = compat.renamed_in_gluon(gl, tma)
    cp_async, cp_async_arrive = compat.cp_async_of(async_copy), async_copy.mbarrier_arrive


def resident_options(warps: int, ctas: int, own_shared: int) -> CompileOptions:
    """For a kernel whose warps all do alike, and which leaves registers for so many CTAs on an SM."""
    return (
        ("source", GluonASTSource),
        ("num_warps", warps),
        ("maxnreg", thread_registers(warps, ctas)),
        ("own_shared", own_shared),
    )
