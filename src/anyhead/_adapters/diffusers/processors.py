"""Older models, such as Stable Diffusion, have processors that call SDPA and know of no backend."""

import warnings
from functools import wraps
from typing import Any

from torch.overrides import TorchFunctionMode

from anyhead._adapters.diffusers.backend import PRECISIONS
from anyhead._adapters.sdpa import lenient
from anyhead._adapters.sdpa.function import translate


def reach_older_ones(modeling_utils: Any) -> None:
    usual = modeling_utils.ModelMixin.set_attention_backend

    @wraps(usual)
    def set_attention_backend(model: Any, backend: str) -> None:
        if isinstance(backend, str) and backend.lower() in PRECISIONS:
            for kind in {type(x.processor) for x in model.modules() if getattr(x, "processor", None)}:
                _let_take_a_backend(kind)
        usual(model, backend)

    modeling_utils.ModelMixin.set_attention_backend = set_attention_backend


def _let_take_a_backend(kind: Any) -> None:
    """With that attribute, diffusers sets and resets its backend as it does any other's."""
    if hasattr(kind, "_attention_backend"):
        return
    usual = kind.__call__
    if "scaled_dot_product_attention" not in usual.__code__.co_names:
        message = f"{kind.__name__} computes its attention itself, so it does not run on anyhead"
        return warnings.warn(f"{message}; use a processor that calls SDPA", stacklevel=3)

    @wraps(usual)
    def call(processor: Any, *args: Any, **kwargs: Any) -> Any:
        if processor._attention_backend is None or processor._attention_backend.value not in PRECISIONS:
            return usual(processor, *args, **kwargs)
        with _OnAnyhead(PRECISIONS[processor._attention_backend.value]):
            return usual(processor, *args, **kwargs)

    kind._attention_backend, kind.__call__ = None, call


class _OnAnyhead(TorchFunctionMode):
    def __init__(self, precision: str | None) -> None:
        self.precision = precision

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is lenient.PYTORCHS or function is lenient.scaled_dot_product_attention:
            return translate(*args, **(kwargs or {}) | {"precision": self.precision})
        return function(*args, **kwargs or {})
