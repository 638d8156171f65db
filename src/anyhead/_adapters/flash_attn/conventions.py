"""Where flash-attn's arguments and results differ from anyhead's."""

from typing import Any

from torch import Tensor

from anyhead._api import checks
from anyhead._api.paged import Paged
from anyhead._api.renaming import with_names
from anyhead._spec.options import Window

WindowSize = tuple[int, int]
NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "dropout": "dropout_p",
    "return_lse": "return_attn_probs",
    "max_q_len": "max_seqlen_q",
    "max_kv_len": "max_seqlen_k",
}


def score_options(
    softmax_scale: float | Tensor | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    if type(softcap) is not float:
        softcap = 0.0 if softcap is None else checks.finite_number("softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": checks.flag("causal", causal),
        "window": flash_window(window_size),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": slopes,
    }


def flash_window(window_size: WindowSize) -> Window | None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(
            f"window_size={window_size!r} is not a pair; pass (left, right), with -1 for no bound"
        )
    left, right = (
        side if type(side) is int else checks.integer("window_size", side, -1) for side in window_size
    )
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


def training_options(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    checks.flag("deterministic", deterministic)  # both passes are, either way
    if checks.flag("return_attn_probs", return_attn_probs) and dropout_p:
        raise NotImplementedError(
            f"return_attn_probs=True with dropout_p={dropout_p} needs all the weights; pass False"
        )
    return {"dropout": dropout_p, "return_lse": return_attn_probs}


def varlen_options(max_seqlen_q: Any, max_seqlen_k: Any) -> dict[str, Any]:
    """These only guide the plan, so one that is a tensor is not worth waiting for."""
    given = {"max_q_len": max_seqlen_q, "max_kv_len": max_seqlen_k}
    return {name: None if isinstance(x, Tensor) and x.numel() == 1 else x for name, x in given.items()}


def with_probabilities(result: Any) -> Any:
    """flash-attn's third result is empty without dropout."""
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


def in_pages(name: str, pages: Tensor, block_table: Tensor) -> Paged:
    return with_names({"pages": name, "table": "block_table"}, Paged, pages, block_table)


def unpacked(name: str, packed: Tensor, parts: int, *leading: str) -> tuple[Tensor, ...]:
    checks.tensor(name, packed, dtypes=checks.FLOATS)
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != parts:
        wanted = ", ".join((*leading, str(parts), "heads", "dim"))
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; make it ({wanted})")
    return packed.unbind(-3)
