"""On a CPU, lengths and offsets that do not fit the tensors raise."""

from functools import partial

import pytest
import torch
from inputs import ints

import anyhead
from anyhead import flash_attn

X = torch.ones(2, 8, 2, 16)
TOKENS = X.flatten(0, 1)
ints = partial(ints, "cpu")
WHOLE = ints([0, 8, 16])
dense = partial(anyhead.attention, X, X, X)
packed = partial(anyhead.varlen_attention, TOKENS, TOKENS, TOKENS)
cached = partial(flash_attn.flash_attn_with_kvcache, X, X, X)
REFUSED = {
    "kv_lens gives sequence 1 a length of 9; use 0 to its 8": lambda: dense(kv_lens=ints([8, 9])),
    "kv_lens gives sequence 0 a length of -1": lambda: dense(kv_lens=ints([-1, 8])),
    "kv_lens gives sequence 0 a length of 4; use 0 to its 3": lambda: packed(
        ints([0, 3, 16]), kv_lens=ints([4, 4])
    ),
    "cu_seqlens_q=.* outside the 16 tokens of q": lambda: packed(ints([0, 8, 17])),
    "cu_seqlens_q=.*-1.* outside": lambda: packed(ints([-1, 8, 16])),
    "cu_seqlens_k=.* outside the 16 tokens of k": lambda: packed(WHOLE, ints([0, 8, 17])),
    "cu_seqlens_k=.* falls": lambda: packed(WHOLE, ints([0, 9, 8])),
    "cache_seqlens gives sequence 0 a length of 9": lambda: cached(cache_seqlens=ints([9, 1])),
    "cache_leftpad gives sequence 1 a length of -2": lambda: cached(cache_leftpad=ints([0, -2])),
    "cu_seqlens_k gives sequence 1 a length of 9": lambda: flash_attn.flash_attn_varlen_func(
        TOKENS, X, X, WHOLE, ints([0, 7, 16]), 8, 9, block_table=ints([[0], [1]])
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_the_refusal_names_the_argument(words):
    with pytest.raises(ValueError, match=words):
        REFUSED[words]()


@pytest.mark.parametrize("compiled", [False, True])
def test_each_call_is_checked(compiled):
    attend = torch.compile(dense, backend="aot_eager", fullgraph=True) if compiled else dense
    lengths = ints([0, 8])
    assert attend(kv_lens=lengths).flatten(1).mean(1).tolist() == [0, 1]
    with pytest.raises(ValueError, match="a length of 9"):
        attend(kv_lens=lengths.add_(1))
