"""Small random-weight diffusion models at their real head sizes, through the override or the backend."""

import pytest
import torch
import transformers
from inputs import qkv
from machine import DEVICE, INTERPRETED
from PIL import Image
from programs import example
from reference import assert_right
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


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=128, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=8,
    )  # fmt: skip
    states = {"hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, 7, 32)}
    places = {"img_ids": torch.rand(16, 3) * 9, "txt_ids": torch.zeros(7, 3)}
    return model, states | places | {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}, 2


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, in_channels=4, out_channels=4, text_dim=32, ffn_dim=16, num_layers=1
    )
    states = {"hidden_states": torch.randn(2, 4, 3, 4, 6), "encoder_hidden_states": torch.randn(2, 7, 32)}
    return model, states | {"timestep": torch.tensor([500, 20])}, 2


def stable_diffusion():
    states = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 7, 32)}
    return unet(), states | {"timestep": torch.tensor([500, 20])}, 14


@pytest.mark.parametrize("make", [flux, wan, stable_diffusion])
@torch.no_grad()
def test_the_named_backend(make, calls):
    model, inputs, count = make()
    model, inputs = model.to(DEVICE).eval(), {name: x.to(DEVICE) for name, x in inputs.items()}
    with sdpa_kernel(SDPBackend.MATH):
        wanted = model(**inputs).sample
    model.set_attention_backend("anyhead")
    torch.testing.assert_close(
        model(**inputs).sample, wanted, atol=2e-3 if DEVICE == "cuda" else 1e-4, rtol=0
    )
    assert [call.eight_bits for call in calls] == [False] * count
    model.set_attention_backend("anyhead_8bit")
    with anyhead.override_sdpa():
        assert (model(**inputs).sample - wanted).norm() < 0.05 * wanted.norm()
    model.reset_attention_backend()
    model(**inputs)
    assert [call.eight_bits for call in calls[count:]] == [True] * count


@torch.no_grad()
def test_an_older_processor_compiles_whole_and_one_without_sdpa_is_named(calls):
    model = diffusers.AutoencoderKL().to(DEVICE).eval()
    model.set_attention_backend("anyhead")
    layer, x = model.encoder.mid_block.attentions[0], torch.randn(1, 64, 4, 4, device=DEVICE)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert len(calls) == 2
    model.set_default_attn_processor()
    with pytest.warns(UserWarning, match="AttnProcessor computes its attention itself"):
        model.set_attention_backend("anyhead")


def test_a_mask_of_keys_and_lse():
    q, k, v = qkv(DEVICE, 5, 7, batch=2, dtype=torch.float32)
    mask, dispatch = (
        torch.rand(2, 7, device=DEVICE) < 0.7,
        diffusers.models.attention_dispatch.dispatch_attention_fn,
    )
    out, lse = dispatch(q, k, v, mask, attention_kwargs={"return_lse": True}, backend="anyhead")
    assert_right(out, lse.mT, q, k, v, mask=mask[:, None, None])
