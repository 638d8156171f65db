"""Long sums are made in two levels.

Tensor cores truncate as they add, by up to 2^-25 of the sum for each term. So an accumulator takes only one
stretch of the terms, whose worst error is the dtype's last bit. The stretches are added with rounding.
"""

import torch

_TERMS = {torch.float16: 2**15, torch.bfloat16: 2**17, torch.float32: 2**13}


def promotion_interval(terms: int, block: int, dtype: torch.dtype) -> int:
    """The blocks in a stretch, or 0 if one stretch holds this many terms."""
    return _TERMS[dtype] // block if terms > _TERMS[dtype] else 0
