"""PyTorch's own attention, as the reference for the drop-in."""

import torch
from reference import FLOOR
from torch import nn
from torch.nn import functional

pytorchs = functional.scaled_dot_product_attention


def assert_as_pytorch(out, *tensors, **options):
    """Against PyTorch's own unfused attention in float64, within twice its error in the given dtype."""

    def unfused(dtype):
        def moved(x):
            return x.to("cpu", dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return pytorchs(*map(moved, tensors), **{name: moved(x) for name, x in options.items()})

    exact, plain = unfused(torch.float64), unfused(out.dtype)
    assert (out.shape, out.dtype) == (exact.shape, tensors[0].dtype)
    if exact.numel():
        bound = 2 * (plain - exact).abs().max() + FLOOR[out.dtype] * exact.abs().max()
        assert (out.cpu() - exact).abs().max() <= bound
