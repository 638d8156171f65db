"""vLLM builds a separate backend for every latent layer's prefill. anyhead's layers have no use for one."""

from typing import Any, ClassVar, NoReturn

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)


class NoPrefillBackend(MLAPrefillBackend):
    """Takes the place of FlashAttention, which refuses some of the GPUs and dtypes that anyhead serves."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            "this model runs its latent prefill outside the attention backend, which anyhead does not serve; "
            "choose another attention backend"
        )

    run_prefill_context_chunk = run_prefill_new_tokens


def keep_other_prefill_out(attention_config: Any) -> None:
    slot, chosen = MLAPrefillBackendEnum.CUSTOM, attention_config.mla_prefill_backend
    path = f"{__name__}.{NoPrefillBackend.__name__}"
    if chosen is not None and not (chosen.is_overridden() and chosen.get_path() == path):
        raise ValueError(
            f"mla_prefill_backend is {chosen.name}, but anyhead runs its own prefill; leave it out"
        )
    register_mla_prefill_backend(slot, path)
    attention_config.mla_prefill_backend = slot
