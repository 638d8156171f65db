"""The backends' names, and the function behind them. Its tensors are (batch, seq, heads, dim)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyhead._api.attention import attention
from anyhead._api.renaming import with_names

PRECISIONS = {"anyhead": None, "anyhead_8bit": "8bit"}
_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "dropout": "dropout_p"}


def register(dispatch: Any) -> None:
    for name, precision in PRECISIONS.items():
        member = _added_to(dispatch.AttentionBackendName, name)
        dispatch._AttentionBackendRegistry.register(member)(_backend(precision))


def _added_to(names: Any, value: str) -> Any:
    """diffusers lists its backends in an enum, which has no public way to grow."""
    member: Any = str.__new__(names, value)
    member._name_, member._value_ = value.upper(), value
    setattr(names, member.name, member)
    names._member_map_[member.name] = names._value2member_map_[value] = member
    names._member_names_.append(member.name)
    return member


def _backend(precision: str | None) -> Callable[..., Any]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,  # it only permits what the shapes say
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        if _parallel_config is not None:
            raise NotImplementedError(
                "parallel_config is given, which the anyhead backend does not take; "
                "keep the native backend, and call anyhead.override_sdpa()"
            )
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # as the native backend reads it
        if key.shape[0] != query.shape[0]:
            key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
        result = with_names(
            _NAMES, attention, query, key, value, mask=attn_mask, dropout=dropout_p, causal=is_causal,
            q_offset=0 if is_causal else None, scale=scale, return_lse=return_lse, precision=precision,
        )  # fmt: skip
        return (result[0], result[1].mT) if return_lse else result

    return attend
