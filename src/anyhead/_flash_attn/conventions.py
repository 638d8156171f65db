"""Where flash-attn's arguments and results differ from anyhead's."""

from typing import Any

from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.options import Window

WindowSize = tuple[int, int]


def score_options(
    softmax_scale: float | None, causal: bool, window_size: WindowSize, softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    if softcap < 0:
        raise ValueError(f"softcap={softcap} is negative; pass 0.0 for no cap, or a positive number")
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": flash_window(window_size),
        "softcap": softcap or None,
        "alibi_slopes": slopes,
    }


def flash_window(window_size: WindowSize) -> Window | None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(
            f"window_size={window_size!r} is not a pair; pass (left, right), with -1 for no bound"
        )
    left, right = window_size
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


def dropout_options(dropout_p: float, return_attn_probs: bool) -> dict[str, Any]:
    if dropout_p and return_attn_probs:
        raise NotImplementedError(
            f"return_attn_probs=True with dropout_p={dropout_p} needs all the weights; pass False"
        )
    return {"dropout": dropout_p, "return_lse": return_attn_probs}


def with_probabilities(result: Any, deterministic: bool) -> Any:
    """flash-attn's third result is empty without dropout. Both passes are deterministic either way."""
    checks.flag("deterministic", deterministic)
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


def unpacked(name: str, packed: Tensor, parts: int, *leading: str) -> tuple[Tensor, ...]:
    checks.tensor(name, packed, dtypes=checks.FLOATS)
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != parts:
        wanted = ", ".join((*leading, str(parts), "heads", "dim"))
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; make it ({wanted})")
    return packed.unbind(-3)
