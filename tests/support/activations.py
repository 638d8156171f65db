"""Saves SigLIP's Q, K and V for a photograph: python tests/support/activations.py FILE [LAYER ...]

With ANYHEAD_ACTIVATIONS=FILE the tests attend to them on every family, on a machine that lacks the model.
"""

import sys

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AttentionInterface, SiglipVisionModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from anyhead._tools.cli.demo import DEFAULT_MODEL


def main(path, layers):
    seen = []

    def recorded(module, *tensors, **options):
        seen.append([x.transpose(1, 2).half() for x in tensors[:3]])
        return sdpa_attention_forward(module, *tensors, **options)

    AttentionInterface.register("recorded", recorded)
    model = SiglipVisionModel.from_pretrained(DEFAULT_MODEL, attn_implementation="recorded")
    photograph = Image.open(get_sample_data("grace_hopper.jpg"))
    with torch.no_grad():
        model(**AutoImageProcessor.from_pretrained(DEFAULT_MODEL)(photograph, return_tensors="pt"))
    torch.save({layer: seen[layer] for layer in layers}, path)


if __name__ == "__main__":
    main(sys.argv[1], [int(layer) for layer in sys.argv[2:]] or [0, 13, 26])
