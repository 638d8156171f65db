import torch
from torch import Tensor

from anyhead._kernels import arguments, row_launch
from anyhead._kernels.gluon import GluonASTSource
from anyhead._kernels.hopper import descriptors
from anyhead._kernels.hopper.parking import parking_lot
from anyhead._kernels.latent import kernel
from anyhead._kernels.masks import launch as masks
from anyhead._kernels.parts.keys import Pages
from anyhead._kernels.runtime import Launch, Stride, overlap_options
from anyhead._kernels.staging import launch as staging
from anyhead._spec.call import Call
from anyhead._spec.plan import LEAST_PAGE, LatentConfig, Plan
from anyhead._spec.stretches import stretch_blocks

_OPTIONS = (("source", GluonASTSource), ("num_warps", 4), ("maxnreg", 168), *overlap_options(True))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, LatentConfig)
    programs, grid, output, after = row_launch.tiling(call, plan, out, lse)
    k, masked = row_launch.cache(call.k, use_alignment=False), call.mask is not None
    data, paged, before = call.k.data, k.pages is not None, []
    if plan.staged_keys:
        buffer = staging.buffer_for(call, call.k, plan.staged_keys)
        data, before = buffer[..., : call.k.dim], [staging.decoding(call, call.k, 0, buffer)]
    run = config.block_k if not paged or data.shape[1] % config.block_k == 0 else LEAST_PAGE
    stretch = stretch_blocks(call.most_keys // plan.fewest_splits, config.block_k, call.product_dtype)
    lot = parking_lot(2 * programs if stretch else 0, call.v.dim // 2, data.device)
    given = (
        arguments.strided(call.q),
        descriptors.for_keys(data, data.shape[0], run, (0, 64))[0],
        descriptors.for_zeros(data, run, 64),
        k.pages or Pages(arguments.null(torch.int32, data.device), Stride(0), 0, 1),
        k.scales,
        arguments.sequences(call),
        arguments.scoring(call),
        masks.unclassified(call, use_alignment=True) if masked else None,
        output,
        grid,
        lot,
        kernel.Shape(
            k_dim=call.k.dim,
            v_dim=call.v.dim,
            dtype=row_launch.DTYPES[call.product_dtype],
            stages=config.stages,
            run=run,
            paged=paged,
            biased=call.biased_without_mask,
            masked=masked,
            stretch=stretch,
        ),
    )
    return [*before, Launch(kernel.attend, programs, given, _OPTIONS, (lot,) if stretch else ()), *after]
