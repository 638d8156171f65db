"""Every GPU kernel, the fastest first. The planner, the tables, the tuner and the launcher all read this."""

from anyhead._planning import (
    bwd_portable,
    bwd_selected,
    bwd_sm80,
    bwd_sm90,
    fwd_decode,
    fwd_latent_sm90,
    fwd_portable,
    fwd_short,
    fwd_sm80,
    fwd_sm90,
)
from anyhead._planning.entries import ForwardKernel
from anyhead._spec.plan import Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

FORWARD = (
    fwd_latent_sm90.KERNEL,
    fwd_sm90.KERNEL,
    fwd_short.KERNEL,
    fwd_decode.KERNEL,
    *fwd_sm80.KERNELS,
    *fwd_portable.KERNELS,
)
BACKWARD = (bwd_selected.KERNEL, bwd_sm90.KERNEL, bwd_sm80.KERNEL, bwd_portable.KERNEL)

GPU_FAMILIES = tuple(dict.fromkeys(kernel.family for kernel in FORWARD))
TABLE_FORMATS = {kernel.table.family: kernel.table for kernel in FORWARD if kernel.table}


def kernel_for(family: str, problem: Problem, target: Gpu) -> ForwardKernel:
    return next(kernel for kernel in FORWARD if kernel.family == family and kernel.claims(problem, target))


def portable_kernel(family: str) -> ForwardKernel:
    return next(kernel for kernel in fwd_portable.KERNELS if kernel.family == family)


def kernel_of(plan: Plan) -> ForwardKernel:
    return next(kernel for kernel in FORWARD if (kernel.name, kernel.family) == (plan.kernel, plan.family))
