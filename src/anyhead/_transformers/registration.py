"""Makes the backend known to transformers, and switches models to it."""

from functools import cache, wraps
from inspect import signature, unwrap
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from anyhead._interface import checks
from anyhead._transformers import batching
from anyhead._transformers import latent as latent_attention
from anyhead._transformers.backend import forward
from anyhead._transformers.masks import make_mask
from anyhead._transformers.names import NAME, NAMES, PACKING, PAGED

Model = TypeVar("Model", bound=nn.Module)


def register() -> None:
    """Makes `attn_implementation="anyhead"` available."""
    for name in (NAME, PACKING):
        AttentionInterface.register(name, forward)
        AttentionMaskInterface.register(name, make_mask)  # or padding masks would never arrive
    AttentionInterface.register(PAGED, batching.paged_forward)
    _refuse_models_without_backends()
    batching.admit_anyhead()


def apply(model: Model, latent: bool = False) -> Model:
    """Switches a loaded model to anyhead, and returns it. A tower's packed windows then take one call.

    With `latent`, a latent-attention model attends over its compressed cache, without expanding it.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers model")
    loaded: Any = model
    _check_has_backends(loaded)
    layers = latent_attention.layers_of(model, required=checks.flag("latent", latent))
    register()
    for (
        part
    ) in loaded.modules():  # a part with its own copy of the config, as in T5, is not reached otherwise
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation(NAME)
    for module in loaded.modules():
        if _packs_for_flash(module):
            module.config._attn_implementation_internal = PACKING
    for layer in layers:
        latent_attention.switch(layer, latent)
    return model


def _packs_for_flash(module: nn.Module) -> bool:
    method = unwrap(type(module).forward)
    names = getattr(getattr(method, "__code__", None), "co_names", ())
    return "is_flash_attention_requested" in names and "cu_seqlens" in signature(method).parameters


def _check_has_backends(model: Any) -> None:
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"model is a {type(model).__name__}, which computes its attention itself and takes no backend; "
            "load it with 'sdpa' and call anyhead.override_sdpa(), or else with 'eager'"
        )


@cache
def _refuse_models_without_backends() -> None:
    """transformers would load them, and they would add a bool mask to their scores, or get none."""
    usual = PreTrainedModel.get_correct_attn_implementation

    @wraps(usual)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen: str = usual(model, *args, **kwargs)
        if chosen in NAMES:
            _check_has_backends(model)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = checked
