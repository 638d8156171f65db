"""A few architectures of each kind from sweep.py, which runs them all."""

import pytest
import transformers as hf
from machine import DEVICE
from sweep import MATCHES, REFUSED, verdicts

from anyhead._adapters.transformers import boundaries, masks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize(
    "name",
    [
        *(
            "Qwen2Model",
            "ModernBertModel",
            "Qwen2VLModel",
            "Pix2StructVisionModel",
            "JetMoeModel",
            "GraniteSWAModel",
        ),
        # Under SDPA's conventions these would differ from eager attention.
        *("DogeModel", "MoshiModel", "Phi4MultimodalVisionModel", "CLIPTextModel", "VideoPrismVisionModel"),
        "MoonshineStreamingModel",
    ],
)
def test_it_matches_eager_attention(name):
    found = verdicts(getattr(hf, name), DEVICE)
    assert "plain" in found and set(found.values()) == {MATCHES}, found


def test_an_encoder_and_decoder_refuse_only_packing():
    found = verdicts(hf.UMT5Model, DEVICE)
    assert found.pop("packed") == REFUSED and set(found.values()) == {MATCHES}, found


def test_a_model_that_takes_no_backend_is_refused():
    assert verdicts(hf.BloomModel, DEVICE) == {"whole": REFUSED}


def test_the_sweep_sees_a_wrong_result(monkeypatch):
    monkeypatch.setattr(masks, "_USE_THEIR_PADDING", ())
    monkeypatch.setattr(boundaries, "of_layer", lambda *_: boundaries.Boundaries())
    found = verdicts(hf.CLIPTextModel, DEVICE)
    assert found["plain"] == MATCHES and found["left-padded"].startswith("off by")
    assert found["packed"].startswith("off by")
