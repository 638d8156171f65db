"""Long sums are made in two levels.

Tensor cores truncate as they add, by up to 2^-25 of the sum for each term. So an accumulator takes only so
many terms that its worst error is the dtype's last bit. It is then promoted: added, with rounding, to a
second one.
"""

import torch

from anyhead._spec.call import Call
from anyhead._spec.plan import Plan

_TERMS = {torch.float16: 2**15, torch.bfloat16: 2**17, torch.float32: 2**13}
_TERMS[torch.float8_e4m3fn] = 2**11  # these products are added with only 14 bits


def promotion_interval(terms: int, block: int, dtype: torch.dtype) -> int:
    """The blocks between two promotions, or 0 if this many terms need none."""
    return _TERMS[dtype] // block if terms > _TERMS[dtype] else 0


def forward_interval(call: Call, plan: Plan, dtype: torch.dtype) -> int:
    """The `promotion_interval` of a forward kernel, whose splits share a row's keys."""
    assert plan.config is not None
    return promotion_interval(call.most_keys // plan.fewest_splits, plan.config.block_k, dtype)


def terms_of(call: Call, which: str) -> int:
    """The most terms that one row of a backward pass's gradient sums."""
    if which == "q":
        return call.most_keys
    longest = call.packing and call.packing.max_q_len
    return call.group * min(longest or call.q.shape[1], call.left + call.right + 1)
