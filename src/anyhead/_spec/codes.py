"""What the kernels need beside 8-bit codes of Q, K and V."""

from typing import Any, NamedTuple

import torch

CODES_OF_A_STEP = 32  # in the sum of one instruction


class Codes(NamedTuple):
    """A score is `product × query's scale × key's scale + query's shift`, where K has lost its mean.

    A block of keys has four scales: one for the keys that each thread of a quad holds. The fields are tensors
    and numbers on the host, and Triton's values in a kernel.
    """

    of_queries: Any  # (rows of the result, 2): the scale and the shift
    of_keys: Any  # (blocks, 4)
    blocks_of_a_head: Any
    of_values: Any  # (sequences, KV heads, V's width + 1): the mean, then the scale. None unless V has codes


def dtype_beside_codes(dtype: torch.dtype) -> torch.dtype:
    """That of P·V, where only Q and K are codes."""
    return torch.bfloat16 if dtype == torch.float32 else dtype
