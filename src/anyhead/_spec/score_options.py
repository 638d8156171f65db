"""The options that change each score by arithmetic, with that arithmetic and its derivative for the CPU.

A field of `ScoreOptions` is all that the checks, the torch ops, the planner and DTensors need: they treat
each by its type. `_kernels.common.score_options` has the arithmetic for the GPU.
"""

from collections.abc import Callable
from typing import NamedTuple, get_type_hints

from torch import Tensor


class ScoreOptions(NamedTuple):
    """None turns one off. A float is positive. A tensor is (q_heads,) or (batch, q_heads).

    Once they are checked, each tensor is (batch or 1, q_heads), in the dtype of the sums.
    """

    softcap: float | None = None
    alibi_slopes: Tensor | None = None


PER_HEAD = tuple(name for name, kind in get_type_hints(ScoreOptions).items() if kind == Tensor | None)
WITHOUT_GRADIENTS = tuple(name for name in PER_HEAD if name != "alibi_slopes")


def capped(x: Tensor, options: ScoreOptions) -> Tensor:
    """From scaled scores to what a `score_mod` takes. It works in place."""
    return x if options.softcap is None else x.div_(options.softcap).tanh_().mul_(options.softcap)


def apply_score_options(
    x: Tensor, options: ScoreOptions, mod: Callable[[Tensor], Tensor], batch: Tensor, distance: Tensor
) -> Tensor:
    """From scaled scores, (batch, tokens, heads, keys), to logits. It works in place.

    `batch` is (batch, 1), and `distance` is each query's position less each key's, (batch, tokens, keys).
    """
    x = mod(capped(x, options))
    if options.alibi_slopes is not None:
        slopes = options.alibi_slopes[batch % len(options.alibi_slopes)]
        x -= slopes[..., None].to(x.dtype) * distance.abs()[:, :, None]
    return x


def through_score_options(gradient: Tensor, scores: Tensor, scale: float, options: ScoreOptions) -> Tensor:
    """From the gradient of `capped` to that of the scaled scores. `scores` are the unscaled ones."""
    if options.softcap is not None:
        gradient *= 1 - (scores * (scale / options.softcap)).tanh().square()
    return gradient
