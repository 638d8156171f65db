"""Tells a listener of each call, and of the kernel that served it."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from anyhead._spec.call import UNBOUNDED, Call

Row = tuple[str, str, int, int, int]  # the heads and options; the kernel; the batch, queries and keys

listener: Callable[[Row], None] | None = None
overheard: ContextVar[list[Row] | None] = ContextVar("anyhead_overheard", default=None)  # for a replay


def tell(row: Row) -> None:
    if (rows := overheard.get()) is not None:
        rows.append(row)
    if listener:
        listener(row)


def tell_of(call: Call, kernel: str) -> None:
    """A packed call's lengths are those of all its sequences together."""
    options = {
        call.k.format.name: call.k.format.dtype != call.q.dtype,
        "packed": call.packing is not None,
        "paged": call.k.table is not None,
        "causal": call.right == 0,
        "window": call.left < UNBOUNDED or 0 < call.right < UNBOUNDED,
        "mask": call.masked,
        "score_mod": call.score_mod is not None,
        "dropout": call.dropout is not None,
    }
    sizes = "/".join(map(str, dict.fromkeys((call.k.dim, call.v.dim))))
    heads = _in_words(call.q, f"{call.q.shape[2]}/{call.k.heads} × {sizes}", *filter(options.get, options))
    tell((heads, kernel, call.batch, call.q.shape[1], call.k.length))


def tell_of_shapes(query: Tensor, key: Tensor, kernel: str) -> None:
    """Of a call that no `Call` describes. The tensors are (..., heads, length, dim)."""
    if query.is_nested:
        return tell((_in_words(query, "nested"), kernel, query.size(0), 0, 0))
    (*_, heads, q_len, dim), (*_, kv_heads, kv_len, _) = ((1, *x.shape) for x in (query, key))
    tell((_in_words(query, f"{heads}/{kv_heads} × {dim}"), kernel, query.shape[:-3].numel(), q_len, kv_len))


def _in_words(q: Tensor, heads: str, *options: str) -> str:
    return ", ".join((heads, str(q.dtype).removeprefix("torch."), *options))
