"""Pretrained models against their eager attention.

ANYHEAD_TEST_TOWER may name a folder with dinov2-small. ANYHEAD_TEST_LARGE=1 adds 4.5 GB of downloads.
"""

import os

import pytest
import torch
import transformers as hf
from architectures import assert_matches_eager
from inputs import HALVES
from machine import DEVICE, SMALL_TOWER, has_capability
from matplotlib.cbook import get_sample_data
from PIL import Image
from programs import example
from reference import check
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import anyhead

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Long ago, in a village at the foot of the mountains, there lived"]
large = pytest.mark.skipif("ANYHEAD_TEST_LARGE" not in os.environ, reason="a large download")
online = pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="it downloads a model")


@pytest.fixture(autouse=True)
def _registered():
    anyhead.transformers.register()
    with torch.no_grad():
        yield


def photograph():
    return Image.open(get_sample_data("grace_hopper.jpg"))


@pytest.mark.parametrize(
    ("name", "layers"), [(SMALL_TOWER, 12), pytest.param("google/siglip-so400m-patch14-384", 27, marks=large)]
)
def test_a_tower_on_a_photograph(name, layers, calls):
    model = hf.AutoModel.from_pretrained(name, attn_implementation="anyhead")
    model = getattr(model, "vision_model", model)
    pixels = AutoImageProcessor.from_pretrained(name)(photograph(), return_tensors="pt").pixel_values
    dtype = torch.float32 if DEVICE == "cpu" else torch.float16
    assert_matches_eager(model, lambda dtype: model(pixels.to(DEVICE, dtype)).pooler_output, dtype)
    assert len(calls) == layers


@pytest.mark.parametrize("dtype", HALVES)
def test_the_whole_siglip_tower_with_random_weights(cuda, calls, dtype):
    sizes = {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}
    with torch.device(cuda):
        model = hf.SiglipVisionModel(
            hf.SiglipVisionConfig(image_size=384, patch_size=14, num_hidden_layers=27, **sizes)
        ).eval()
    pixels = torch.tensor(list(photograph().resize((384, 384)).tobytes())).view(1, 384, 384, 3) / 127.5 - 1
    pixels = pixels.permute(0, 3, 1, 2)
    assert_matches_eager(model, lambda dtype: model(pixels.to(cuda, dtype)).last_hidden_state, dtype)
    assert len(calls) == 27
    family = anyhead.explain(calls[0].q, calls[0].k.data, calls[0].v.data).family
    assert (family == "hopper") == (has_capability(90) and not has_capability(100))


@online
@pytest.mark.parametrize("name", [SMOLLM2, pytest.param("openai-community/gpt2", marks=large)])
def test_greedy_text_from_a_left_padded_batch(name, calls):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)

    def generate(implementation, cache):
        model = hf.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )
        settings = {"max_new_tokens": 16, "do_sample": False, "disable_compile": True}
        return tokenizer.batch_decode(
            model.to(DEVICE).generate(**inputs, cache_implementation=cache, **settings)
        )

    expected = generate("eager", "dynamic")
    assert not calls
    assert generate("anyhead", "dynamic") == generate("anyhead", "static") == expected
    assert calls


@online
def test_a_quantised_cache_costs_little_perplexity():
    found = example("cache_perplexity").perplexities(passages=1, length=256)
    assert found["q8_0"] != found["f32"]
    assert found["q8_0"] == pytest.approx(found["f32"], rel=0.01)
    assert found["q4_0"] == pytest.approx(found["f32"], rel=0.04)


@large
def test_bert_with_padding(calls):
    name = "google-bert/bert-base-uncased"
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    model = hf.AutoModel.from_pretrained(name)
    assert_matches_eager(model, lambda _: model(**inputs).last_hidden_state)
    assert len(calls) == 12


@online
def test_whisper(calls):
    name, seconds = "openai/whisper-tiny", torch.arange(48_000) / 16_000
    chirp = (900 * seconds**2).sin() * (7 * seconds).sin()
    heard = hf.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16_000, return_tensors="pt")
    model, features = (
        hf.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE),
        heard.input_features.to(DEVICE),
    )

    def transcribe():
        return model.generate(features, language="en", max_new_tokens=6)

    model.set_attn_implementation("eager")
    tokens = transcribe()
    anyhead.transformers.apply(model)
    assert torch.equal(transcribe(), tokens)
    forced = torch.randint(50_000, (1, 200), device=DEVICE)
    assert_matches_eager(model, lambda dtype: model(features.to(dtype), decoder_input_ids=forced).logits)
    assert {call.q.shape[1] for call in calls} >= {1, 1500}


@pytest.mark.skipif("ANYHEAD_ACTIVATIONS" not in os.environ, reason="see activations.py")
@pytest.mark.parametrize("dtype", HALVES)
def test_real_activations(device, dtype):
    for tensors in torch.load(os.environ["ANYHEAD_ACTIVATIONS"]).values():
        check(*(x.to(device, dtype) for x in tensors))
