"""Real models against their eager attention. ANYHEAD_TEST_TOWER may name a folder with dinov2-small."""

import os

import pytest
import torch
import transformers
from conftest import INTERPRETED, SMALL_TOWER
from inputs import HALVES
from matplotlib.cbook import get_sample_data
from PIL import Image
from reference import check
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import anyhead

DEVICE = "cpu" if INTERPRETED else "cuda"
HEADS_OF_72 = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def families(monkeypatch):
    """The family of each call that reaches anyhead."""
    anyhead.transformers.register()
    seen = []

    def watched(*tensors, **options):
        seen.append(anyhead.explain(*tensors, **options).family)
        return anyhead.attention(*tensors, **options)

    monkeypatch.setattr(anyhead.transformers, "attention", watched)
    with torch.no_grad():
        yield seen


def assert_matches_eager(model, dtype, **inputs):
    """At most twice as far from float64 as the model's eager attention is in the same dtype."""

    def run(implementation, dtype):
        model.set_attn_implementation(implementation)
        given = {name: x.to(DEVICE, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        return model.to(DEVICE, dtype)(**given).last_hidden_state.double()

    ours, eager, exact = run("anyhead", dtype), run("eager", dtype), run("eager", torch.float64)
    errors = [float((x - exact).norm() / exact.norm()) for x in (ours, eager)]
    print(f"{dtype}: {errors[0]:.1e} from float64 with anyhead, {errors[1]:.1e} with eager attention")
    assert errors[0] <= 2 * errors[1]


def photograph():
    return Image.open(get_sample_data("grace_hopper.jpg"))


def test_a_pretrained_tower_on_a_photograph(families):
    model = transformers.AutoModel.from_pretrained(SMALL_TOWER, attn_implementation="anyhead")
    pixels = AutoImageProcessor.from_pretrained(SMALL_TOWER)(photograph(), return_tensors="pt")
    assert_matches_eager(model, torch.float32 if DEVICE == "cpu" else torch.float16, **pixels)
    assert len(families) == 12


@pytest.mark.parametrize("dtype", HALVES)
def test_the_whole_siglip_tower_with_random_weights(cuda, families, dtype):
    sizes = {
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
    }
    with torch.device(cuda):
        model = transformers.SiglipVisionModel(
            transformers.SiglipVisionConfig(image_size=384, patch_size=14, **sizes)
        )
    pixels = torch.tensor(list(photograph().resize((384, 384)).tobytes())).view(1, 384, 384, 3) / 127.5 - 1
    assert_matches_eager(model.eval(), dtype, pixel_values=pixels.permute(0, 3, 1, 2))
    assert len(families) == 27
    assert ({*families} == {"hopper"}) == (torch.cuda.get_device_capability() == (9, 0))


def test_a_padding_mask_arrives(families):
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, initializer_range=0.2, **HEADS_OF_72)
    )
    padding = torch.arange(70) < torch.tensor([[70], [9]])
    assert_matches_eager(
        model.eval(), torch.float32, input_ids=torch.randint(50, (2, 70)), attention_mask=padding
    )
    assert len(families) == 2


def test_a_decoder_is_causal(families):
    config = transformers.LlamaConfig(
        vocab_size=50, num_key_value_heads=1, initializer_range=0.2, **HEADS_OF_72
    )
    assert_matches_eager(
        transformers.LlamaModel(config).eval(), torch.float32, input_ids=torch.randint(50, (2, 30))
    )
    assert len(families) == 2


@pytest.mark.parametrize("extra", ["position_bias", "cu_seq_lens_q", "indices"])
def test_what_the_backend_cannot_honour_raises(extra):
    x = torch.zeros(1, 1, 2, 8)
    with pytest.raises(NotImplementedError, match=extra):
        transformers.AttentionInterface()["anyhead"](torch.nn.Identity(), x, x, x, None, **{extra: x})


@pytest.mark.skipif("ANYHEAD_ACTIVATIONS" not in os.environ, reason="see activations.py")
@pytest.mark.parametrize("dtype", HALVES)
def test_real_activations(device, dtype):
    for tensors in torch.load(os.environ["ANYHEAD_ACTIVATIONS"]).values():
        check(*(x.to(device, dtype) for x in tensors))
