"""Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(pdl: tl.constexpr):
    """Waits for the kernels before. It must come before any access to global memory."""
    if pdl:
        tl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(pdl: tl.constexpr):
    if pdl:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
