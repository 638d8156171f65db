"""Small random-weight diffusion models at their real head sizes, through override_sdpa."""

import pytest
import torch
import transformers
from machine import DEVICE, INTERPRETED
from PIL import Image
from programs import example
from torch.nn.attention import SDPBackend, sdpa_kernel

import anyhead

diffusers = pytest.importorskip("diffusers")

PRECISIONS = [torch.float32] if INTERPRETED else [torch.float32, torch.float16]


def unet():
    """One head where Stable Diffusion 1.5 has eight."""
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(40, 80, 160),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=1,
        norm_num_groups=8,
        cross_attention_dim=32,
    )


@torch.no_grad()
def assert_matches_unfused(model, dtype, **inputs):
    def run(dtype):
        given = {name: x.to(DEVICE, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        return torch.nn.Module.to(model, DEVICE, dtype).eval()(**given).sample.double()

    for name, weight in model.named_parameters():
        if "to_q" in name:
            weight *= 6  # or the scores would be too flat to matter
    with anyhead.override_sdpa():
        ours = run(dtype)
    with sdpa_kernel(SDPBackend.MATH):
        plain, exact = run(dtype), run(torch.float64)
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_stable_diffusion(dtype, calls):
    inputs = {"sample": torch.randn(2, 4, 16, 16), "encoder_hidden_states": torch.randn(2, 77, 32)}
    assert_matches_unfused(unet(), dtype, **inputs, timestep=torch.tensor([500, 20]))
    shapes = {(call.k.dim, call.k.length) for call in calls}
    assert shapes == {(40, 256), (80, 64), (160, 16), (40, 77), (80, 77), (160, 77)}


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_pixart_and_its_additive_mask(dtype, calls):
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2, num_layers=2, sample_size=32, cross_attention_dim=144, caption_channels=32
    )
    caption = {
        "encoder_hidden_states": torch.randn(2, 120, 32),
        "encoder_attention_mask": (torch.arange(120) < torch.tensor([[120], [9]])).long(),
    }
    assert_matches_unfused(
        model, dtype, hidden_states=torch.randn(2, 4, 32, 32), timestep=torch.tensor([500, 20]), **caption
    )
    assert [(call.k.dim, call.mask is not None) for call in calls] == [(72, False), (72, True)] * 2


def test_the_example(tmp_path, calls):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=77),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path)
    example("diffusion").main(["a", str(tmp_path / "a.png"), "--model", str(tmp_path), "--steps", "2"])
    assert Image.open(tmp_path / "a.png").size == (16, 16)
    assert {call.k.dim for call in calls} == {32, 40, 80, 160, 64}
