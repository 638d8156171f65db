"""A vision model from transformers with one photograph: a caption matcher, a classifier or a backbone."""

from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers import AttentionInterface

# The top-level name insists on torchvision, which this one does without.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import anyhead.transformers

CAPTIONS = [
    "a portrait of a woman in a naval uniform",
    "an astronaut in a space suit",
    "a photo of a cat",
    "a photo of a dog",
    "a plate of food",
    "a city street",
    "a mountain landscape",
]


class Tower:
    def __init__(self, name: str, photograph: Image, device: torch.device) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        self.name, self.dtype = name, torch.float16 if device.type == "cuda" else torch.float32
        self.classifies = any("ForImageClassification" in kind for kind in config.architectures or ())
        processor = AutoImageProcessor.from_pretrained(name)
        self.pixels = processor(photograph, return_tensors="pt").to(device, self.dtype)
        kind = transformers.AutoModelForImageClassification if self.classifies else transformers.AutoModel
        self.model = kind.from_pretrained(name, dtype=self.dtype).to(device)
        self.matches_captions = hasattr(self.model, "get_text_features")

        anyhead.transformers.register()
        self._backend = AttentionInterface()["anyhead"]
        self._first_inputs: list[Tensor] = []
        self._calls = 0

    def use(self, implementation: str) -> None:
        self.model.set_attn_implementation(implementation)

    def look(self) -> Tensor:
        """The image's logits or embedding."""
        self._calls = 0
        AttentionInterface.register("anyhead", self._watched)
        try:
            run = self.model.get_image_features if self.matches_captions else self.model
            output = run(**self.pixels)
        finally:
            AttentionInterface.register("anyhead", self._backend)
        if self.classifies:
            return output.logits[0].float()
        pooled = getattr(output, "pooler_output", None)
        return (output.last_hidden_state.mean(1) if pooled is None else pooled)[0].float()

    def first_attention_inputs(self) -> tuple[list[Tensor], int]:
        """Q, K and V of the first layer, and how many calls anyhead served in the last look."""
        if not self._calls:
            raise ValueError(
                "it has no attention layer that a backend can replace; choose a vision transformer"
            )
        return self._first_inputs, self._calls

    def answer(self, seen: Tensor, captions: list[str] | None) -> str:
        if self.matches_captions:
            return self._best_caption(seen, captions or CAPTIONS)
        if captions:
            raise ValueError("it has no text tower to read --caption with; leave that out")
        if self.classifies:
            chance, label = seen.softmax(-1).max(-1)
            return f"{self.model.config.id2label[int(label)]} ({float(chance):.0%})"
        start = ", ".join(f"{value:.3f}" for value in seen.flatten()[:4].tolist())
        return f"an embedding of {seen.numel()} numbers: {start}, …"

    def _best_caption(self, image: Tensor, captions: list[str]) -> str:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        length = self.model.config.text_config.max_position_embeddings
        tokens = tokenizer(
            captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        texts = self.model.get_text_features(**tokens.to(image.device)).pooler_output.float()
        logits = torch.cosine_similarity(texts, image) * self.model.logit_scale.float().exp()
        chance, best = logits.softmax(-1).max(-1)
        return f'"{captions[int(best)]}" ({float(chance):.0%} among {len(captions)} captions)'

    def _watched(self, module: Any, *tensors: Tensor, **options: Any) -> Any:
        if not self._calls:
            self._first_inputs = [x.transpose(1, 2) for x in tensors[:3]]
        self._calls += 1
        return self._backend(module, *tensors, **options)
