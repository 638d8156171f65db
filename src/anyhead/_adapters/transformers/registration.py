"""Makes the backend known to transformers, and switches models to it."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from anyhead._adapters.transformers import batching, boundaries
from anyhead._adapters.transformers import latent as latent_attention
from anyhead._adapters.transformers.backend import forward
from anyhead._adapters.transformers.configs import let_configs_ask_for_weights
from anyhead._adapters.transformers.masks import make_mask
from anyhead._adapters.transformers.names import MASKED, NAME, PACKING, PAGED, runs_on_anyhead
from anyhead._adapters.transformers.vetting import check_takes_a_backend, vet_models_as_they_load
from anyhead._api import checks

Model = TypeVar("Model", bound=nn.Module)


def register() -> None:
    """Makes `attn_implementation="anyhead"` available."""
    for name in (NAME, PACKING):
        AttentionInterface.register(name, forward)
        AttentionMaskInterface.register(name, make_mask)  # or padding masks would never arrive
    AttentionInterface.register(MASKED, forward)
    AttentionMaskInterface.register(MASKED, eager_mask)
    AttentionInterface.register(PAGED, batching.paged_forward)
    vet_models_as_they_load()
    batching.admit_anyhead()
    let_configs_ask_for_weights()
    _let_towers_pack_as_they_switch()


@cache
def _let_towers_pack_as_they_switch() -> None:
    """Their packed windows then take one call."""

    def followed(usual: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(usual)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = usual(model, *args, **kwargs)
            if runs_on_anyhead(model.config):
                for module in filter(boundaries.packs_for_flash, model.modules()):
                    if runs_on_anyhead(module.config):
                        boundaries.let_pack(module)
            return result

        return method

    PreTrainedModel.post_init = followed(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = followed(PreTrainedModel.set_attn_implementation)


def apply(model: Model, latent: bool = False) -> Model:
    """Switches a loaded model to anyhead, and returns it.

    With `latent`, a latent-attention model attends over its compressed cache, without expanding it.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers model")
    parts: list[Any] = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        check_takes_a_backend(part)
    layers = latent_attention.layers_of(model, required=checks.flag("latent", latent))
    register()
    for part in parts:  # one with its own copy of the config, as in T5, is not reached otherwise
        part.set_attn_implementation(NAME)
    for layer in layers:
        latent_attention.switch(layer, latent)
    return model
