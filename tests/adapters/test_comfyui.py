"""The ComfyUI node. With ANYHEAD_COMFYUI, the path of a checkout, it is tested within ComfyUI too."""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from runpy import run_path

import pytest
import torch
from inputs import qkv
from machine import DEVICE
from reference import reference

NODE = run_path(Path(__file__).parents[2] / "comfyui/__init__.py")
assert_near = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("mask_axes", [None, (5, 7), (2, 5, 7), (2, 4, 1, 7)])
def test_its_conventions(skip_reshape, skip_output_reshape, mask_axes):
    q, k, v = qkv(DEVICE, 5, 7, 40, batch=2, heads=4, kv_heads=2, dtype=torch.float32)
    mask = mask_axes and torch.randn(mask_axes, device=DEVICE)
    given = (x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v))
    out = NODE["attend"](None, None, *given, 4, mask, None, skip_reshape, skip_output_reshape, scale=0.1)
    wanted, _ = reference(q, k, v, scale=0.1, mask=mask[:, None] if mask_axes == (2, 5, 7) else mask)
    assert_near(out, wanted.transpose(1, 2) if skip_output_reshape else wanted.flatten(2))


@pytest.fixture
def comfy(monkeypatch):
    if "ANYHEAD_COMFYUI" not in os.environ:
        pytest.skip("set ANYHEAD_COMFYUI")
    monkeypatch.syspath_prepend(os.environ["ANYHEAD_COMFYUI"])
    monkeypatch.setattr(sys, "argv", ["main.py"])
    import_module("comfy.cli_args").args.cpu = DEVICE == "cpu"
    for name in ("model_patcher", "ldm.modules.attention", "ldm.flux.model"):
        import_module(f"comfy.{name}")
    return import_module("comfy")


@pytest.mark.parametrize("precision", NODE["PRECISIONS"])
@pytest.mark.parametrize("kind", ["unet", "flux"])
@torch.no_grad()
def test_within_comfyui(comfy, kind, precision, calls):
    operations, normal = comfy.ops.disable_weight_init, partial(torch.randn, device=DEVICE)
    if kind == "unet":
        model = comfy.ldm.modules.attention.SpatialTransformer(
            160, 4, 40, context_dim=32, operations=operations
        )
        inputs = {"x": normal(2, 160, 6, 6), "context": normal(2, 7, 32)}
    else:
        model = comfy.ldm.flux.model.Flux(
            operations=operations, in_channels=4, out_channels=4, vec_in_dim=8, context_in_dim=32,
            hidden_size=64, mlp_ratio=1, num_heads=2, depth=1, depth_single_blocks=1, axes_dim=[8, 12, 12],
            theta=10_000, patch_size=2, qkv_bias=True, guidance_embed=False,
        )  # fmt: skip
        inputs = {
            "x": normal(2, 4, 8, 8),
            "timestep": normal(2),
            "context": normal(2, 7, 32),
            "y": normal(2, 8),
        }
    for weight in model.to(DEVICE).parameters():
        weight.normal_(0 if weight.ndim > 1 else 0.5, weight[0].numel() ** -0.5 / 2)
    usual = comfy.model_patcher.ModelPatcher(model, torch.device(DEVICE), torch.device("cpu"))
    node = NODE["NODE_CLASS_MAPPINGS"]["AnyheadAttention"]()
    (patched,) = getattr(node, node.FUNCTION)(model=usual, precision=precision)
    wanted = model(**inputs, transformer_options=usual.model_options["transformer_options"])
    assert not calls
    out = model(**inputs, transformer_options=patched.model_options["transformer_options"])
    assert [call.eight_bits for call in calls] == [precision == "8bit"] * 2
    assert (out - wanted).norm() < (0.05 if precision == "8bit" and DEVICE != "cpu" else 1e-4) * wanted.norm()
