"""A call's options as its caller gave them. `checks.call.checked_call` turns them into a `Call`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from anyhead._spec.call import Packing
from anyhead._spec.mods.traced import Mods
from anyhead._spec.score_options import ScoreOptions

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    scale: float | Tensor | None = None
    causal: bool | Tensor = False
    window: Window | None = None
    q_offset: int | Tensor | None = None
    mask: Any = None  # a tensor, or a BlockMask
    sinks: Tensor | None = None
    kv_lens: Tensor | None = None
    kv_indices: Tensor | None = None
    dropout: float = 0.0
    return_lse: bool = False
    score: ScoreOptions = ScoreOptions()
    packing: Packing | None = None
    seed: Tensor | None = None  # with dropout, once it has been drawn
    shard: int | None = None  # of a DTensor, so that dropout differs between shards
    out: Tensor | None = None
    return_max_logit: bool = False
    score_mod: Callable[..., Any] | None = None
    precision: str | None = None
    in_any_layout: bool = False  # the caller lays the result out by itself
    mods: Mods | None = None  # once they are traced, in place of `score_mod` and of a `mask` of blocks


PACKING_KEYWORDS = ("cu_seqlens_q", "cu_seqlens_k", "max_q_len", "max_kv_len")
KEYWORDS = (
    *Options._fields[: Options._fields.index("score")],
    *ScoreOptions._fields,
    "out",
    "return_max_logit",
    "score_mod",
    "precision",
    *PACKING_KEYWORDS,
)


def from_keywords(**keywords: Any) -> Options:
    """From the keyword arguments of `attention`, or with `cu_seqlens_q` from those of `varlen_attention`."""
    for name in [name for name in keywords if name not in KEYWORDS]:
        raise TypeError(f"{name}={keywords[name]!r} is not an option; use one of {', '.join(KEYWORDS)}")
    packed = [keywords.pop(name, None) for name in PACKING_KEYWORDS]
    if any(value is not None for value in packed):
        keywords["packing"] = Packing(*packed)
    score = ScoreOptions(**{name: keywords.pop(name) for name in ScoreOptions._fields if name in keywords})
    return Options(**keywords, score=score)
