"""Compiler options for the kernels in plain Triton."""

from anyhead._runtime.compiler import CompileOptions
from anyhead._spec.call import Call
from anyhead._spec.plan import Multiply


def compiler_options(call: Call, multiply: Multiply) -> CompileOptions:
    return _product_options(multiply) + fusion_options(call)


def fusion_options(call: Call) -> CompileOptions:
    """Which product the compiler fuses into a sum, and so leaves unrounded, differs between variants."""
    return (("enable_fp_fusion", False),) if call.batch_invariant else ()


def _product_options(multiply: Multiply) -> CompileOptions:
    if multiply.is_relabelled:
        from anyhead._runtime import relabelled  # it needs Gluon

        source = relabelled.TURING if multiply is Multiply.TURING else relabelled.SWIZZLED_FMA
        return (("source", source),)
    return (("matrix_instr_nonkdim", 16),) if multiply is Multiply.MFMA_16 else ()
