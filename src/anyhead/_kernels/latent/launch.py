from torch import Tensor

from anyhead._kernels import arguments, row_launch
from anyhead._kernels.gluon import GluonASTSource
from anyhead._kernels.hopper import descriptors
from anyhead._kernels.latent import kernel
from anyhead._kernels.masks import launch as masks
from anyhead._kernels.runtime import Launch, overlap_options
from anyhead._spec.call import Call
from anyhead._spec.plan import LatentConfig, Plan

_OPTIONS = (("source", GluonASTSource), ("num_warps", 4), ("maxnreg", 168), *overlap_options(True))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, LatentConfig)
    programs, grid, output, after = row_launch.tiling(call, plan, out, lse)
    half, masked = call.v.dim // 2, call.mask is not None
    given = (
        arguments.strided(call.q),
        *descriptors.for_keys(call.k.data, call.batch, config.block_k, (0, half, half + 64))[:2],
        row_launch.scales(call.k),
        arguments.sequences(call),
        arguments.scoring(call),
        masks.unclassified(call, use_alignment=True) if masked else None,
        output,
        grid,
        kernel.Shape(call.k.dim, call.v.dim, row_launch.DTYPES[call.product_dtype], config.stages, call.biased_without_mask, masked),
    )
    return [Launch(kernel.attend, programs, given, _OPTIONS), *after]
