"""transformers gives a registered backend to any model, also one that would misread its masks."""

import sys
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel

from anyhead._adapters.transformers.names import MASKED, NAME, NAMES

# They refuse SDPA only for its lack of softcap or sinks, and keep its conventions.
_LIKE_SDPA = ("gemma2", "gemma4", "gemma4_text", "gemma4_vision", "gpt_oss")
# They support SDPA, but a layer's `is_causal` disagrees with the mask that it may be left without.
_NEED_EAGER_MASKS = (
    "blt", "doge", "kyutai_speech_to_text", "lightglue", "moshi", "phi4_multimodal_audio",
    "phi4_multimodal_vision", "umt5",
)  # fmt: skip


def check_takes_a_backend(model: Any) -> None:
    picks_a_class = any(
        name.endswith("_ATTENTION_CLASSES") for name in dir(sys.modules[type(model).__module__])
    )
    if picks_a_class or not model._can_set_attn_implementation():
        raise ValueError(
            f"{type(model).__name__} computes its attention itself, and takes no backend; load it with "
            "'sdpa' and call anyhead.override_sdpa(), or name anyhead for the model's other parts alone"
        )


@cache
def vet_models_as_they_load() -> None:
    usual = PreTrainedModel.get_correct_attn_implementation

    @wraps(usual)
    def vetted(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen: str = usual(model, *args, **kwargs)
        if chosen in NAMES:
            check_takes_a_backend(model)
        if chosen in (NAME, MASKED):
            return NAME if _keeps_sdpas_conventions(model) else MASKED
        return chosen

    PreTrainedModel.get_correct_attn_implementation = vetted


def _keeps_sdpas_conventions(model: Any) -> bool:
    kind = model.config.model_type
    return kind in _LIKE_SDPA or (model._supports_sdpa and not kind.startswith(_NEED_EAGER_MASKS))
