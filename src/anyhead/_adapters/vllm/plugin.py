"""The entry point. It runs in every vLLM that has anyhead beside it, so it loads and changes little."""

import logging
import sys

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from anyhead._adapters.vllm import selection

logger = logging.getLogger("vllm.anyhead")  # under vLLM's handlers


def register() -> None:
    """Offers anyhead as the attention backend CUSTOM."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        slot = AttentionBackendEnum.CUSTOM
        is_taken = slot.is_overridden()
    except (ImportError, AttributeError):  # a release without this registry has no way to select anyhead
        return
    if is_taken:
        if not selection.is_anyhead(slot):
            logger.warning(
                "The attention backend CUSTOM is %s; to make it anyhead, set VLLM_PLUGINS=anyhead",
                slot.get_path(),
            )
        return
    register_backend(slot, selection.BACKEND_PATH)
    if selection.release() in selection.RELEASES:
        # Towers are built before vLLM looks for the backend. Its own way to replace their layer would hold
        # whatever the backend, miss subclasses, and fail in the next plugin that wants to do the same.
        register_module_module_registration_hook(_on_new_module)


def _on_new_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    configs = sys.modules.get("vllm.config.vllm")
    config = configs and configs.get_current_vllm_config_or_none()
    if config and module is not None and selection.is_anyhead(config.attention_config.backend):
        from anyhead._adapters.vllm.layers import admit

        admit(module, config)


def __getattr__(name: str) -> type:
    """vLLM has one slot for a plugin's backend, and wants different classes for latent and other layers."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    selection.check_release()
    from vllm.config import get_current_vllm_config

    from anyhead._adapters.vllm.backends import AnyheadBackend, AnyheadLatentBackend

    model = get_current_vllm_config().model_config
    logger.info("anyhead serves the attention backend CUSTOM")
    return AnyheadLatentBackend if model is not None and model.use_mla else AnyheadBackend
