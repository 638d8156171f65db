"""Sends the calls of PyTorch's `flex_attention` to anyhead's."""

from functools import wraps
from typing import Any

from anyhead._adapters.flex.function import flex_attention
from anyhead._api.handing_back import REFUSALS, handed_back, reason_of, why_not


def install(module: Any) -> None:
    pytorchs = module.flex_attention

    def overriding(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not (reason := why_not(query, key, value)):
            try:
                return flex_attention(query, key, value, *args, **kwargs)
            except REFUSALS as refusal:
                reason = reason_of(refusal, query)
        result = pytorchs(query, key, value, *args, **kwargs)
        handed_back(reason, query, key)
        return result

    module.flex_attention = wraps(pytorchs, updated=())(overriding)
