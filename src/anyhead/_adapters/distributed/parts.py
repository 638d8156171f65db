"""Attention between pieces of sequences, by their positions in the whole."""

from bisect import bisect_right

from torch import Tensor

from anyhead._adapters.distributed.layout import Piece
from anyhead._api.checks.options import window_sides
from anyhead._spec.call import Packing
from anyhead._spec.options import Options
from anyhead._spec.score_options import PER_HEAD


def needs_positions(options: Options) -> bool:
    return (
        bool(options.causal)
        or window_sides(options.window) != (None, None)
        or options.score.alibi_slopes is not None
    )


def placed(options: Options, queries: Piece, keys: Piece, lead: int) -> Options | None:
    """The options for these two pieces, unless they see nothing. The first query of all lies at `lead`."""
    offset, (left, right) = lead + queries.position - keys.position, window_sides(options.window)
    right = 0 if options.causal else right
    too_early = right is not None and offset + queries.length + right <= 0
    too_late = left is not None and offset - left >= keys.length
    if too_early or too_late or not (queries.length and keys.length):
        return None
    if right is not None and offset + right >= keys.length - 1:  # it hides nothing, and would cost time
        right = None
    return options._replace(q_offset=offset, causal=False, window=(left, right))


def within_documents(options: Options, queries: Piece, keys: Piece, starts: Tensor) -> Options:
    """For two placed pieces of packed documents. Each document's part of either is a packed sequence."""
    q_starts, kv_starts = ((starts - x.position).clamp(0, x.length) for x in (queries, keys))
    offsets = queries.position - keys.position + q_starts[:-1] - kv_starts[:-1]
    return options._replace(q_offset=offsets, packing=Packing(q_starts, kv_starts, None, None))


def share_a_document(queries: Piece, keys: Piece, starts: list[int]) -> bool:
    first, last = (
        [bisect_right(starts, x.position + step * (x.length - 1)) for x in (queries, keys)] for step in (0, 1)
    )
    return max(*first, 1) <= min(*last, len(starts) - 1)


def settings(options: Options) -> dict[str, object]:
    """Those that are the same on every rank."""
    named = {
        "scale": options.scale,
        "causal": options.causal,
        **options.score._asdict(),
        "sinks": options.sinks,
    }
    given = {f"whether {name} is given": named.pop(name) is not None for name in (*PER_HEAD, "sinks")}
    return named | given | {"window": window_sides(options.window)}
