"""What transformers accepts as `attn_implementation`.

These run in the midst of that library's import, so the backend is imported only once a model names it.
"""

from functools import wraps
from importlib import import_module
from typing import Any

from anyhead._adapters.adoption.stand_ins import stands_in_for
from anyhead._adapters.transformers.names import NAME, NAMES

_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_3"}


def accept_the_name(modeling_utils: Any) -> None:
    usual = modeling_utils.PreTrainedModel._check_and_adjust_attn_implementation

    @wraps(usual)
    def checked(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        name = NAME if _would_fetch_a_kernel(model, attn_implementation) else attn_implementation
        if name in NAMES:
            import_module("anyhead._adapters.transformers.registration").register()
        return usual(model, name, *args, **kwargs)

    modeling_utils.PreTrainedModel._check_and_adjust_attn_implementation = checked


def _would_fetch_a_kernel(model: Any, name: str | None) -> bool:
    """As a model with sinks does, which flash-attn's functions do not take."""
    listed = getattr(model, "_compatible_flash_implementations", None)
    return name in _PACKAGES and stands_in_for(_PACKAGES[name]) and listed is not None and name not in listed


def accept_flash_attention(flash_utils: Any) -> None:
    """The stand-ins run on a CPU too. And transformers may have looked for the packages before they came."""
    for name, package in _PACKAGES.items():
        if stands_in_for(package):
            entry = flash_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX[int(name[-1])]
            entry["general_availability_check"] = _yes
            entry["supported_devices"] += ((_yes, "cpu"),)
            setattr(flash_utils, f"is_flash_attn_{name[-1]}_available", _yes)


def _yes(*unused: Any, **options: Any) -> bool:
    return True
