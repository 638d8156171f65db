"""How many programs a pass has, and how much each sums."""

from anyhead._kernels.common import arguments
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv


def query_tiles(call: Call, block: int) -> tuple[int, int]:
    """The slots of one head of one batch entry, and the count of those planes."""
    return arguments.max_m_tiles(call, 1, block), call.q.shape[0] * call.q.shape[2]


def terms_of(call: Call, which: str) -> int:
    """The most that one row of this pass's gradient sums."""
    if which == "q":
        return call.most_keys
    longest = call.packing and call.packing.max_q_len
    return call.group * min(longest or call.q.shape[1], call.left + call.right + 1)


def key_tiles(call: Call, block: int) -> tuple[int, int]:
    batch, keys, heads, _ = call.k.data.shape
    is_packed = call.packing is not None and call.packing.kv_starts is not None
    return keys // block + call.batch + 2 if is_packed else cdiv(keys, block), batch * heads
