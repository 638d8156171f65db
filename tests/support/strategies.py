"""Hypothesis's strategies for calls and targets."""

import torch
from hypothesis import strategies as st
from inputs import DTYPES, FORMATS

import anyhead
from anyhead._api.checks.call import checked_call
from anyhead._spec.options import from_keywords
from anyhead._spec.target import TARGETS

gpus = st.sampled_from([target for target in TARGETS.values() if target.name != "cpu"]) | st.just(
    TARGETS["sm_90"]
)
lengths = st.sampled_from([1, 2, 8, 40, 77, 512, 729, 4096, 5776, 65536]) | st.integers(1, 40_000)
head_sizes = st.sampled_from([40, 64, 72, 128, 256, 576, 1024]) | st.integers(1, 1024)


def _meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


@st.composite
def calls(draw):
    """A valid call on meta tensors."""
    batch, kv_heads, group = (draw(st.sampled_from(sizes)) for sizes in ([1, 2, 33], [1, 8], [1, 4, 20]))
    q_len, kv_len, dim, dtype = draw(lengths), draw(lengths), draw(head_sizes), draw(st.sampled_from(DTYPES))
    format = draw(st.none() | st.sampled_from(FORMATS)) if dim % 128 == 0 else None
    page_size = draw(st.sampled_from([0, 0, 0, 7, 16]))
    table = _meta(batch, -(-kv_len // page_size), dtype=torch.int32) if page_size else None

    def cache():
        shape = (table.numel(), page_size, kv_heads, dim) if page_size else (batch, kv_len, kv_heads, dim)
        data = anyhead.Quantized.empty(shape, format, device="meta") if format else _meta(*shape, dtype=dtype)
        return anyhead.Paged(data, table) if page_size else data

    k = cache()
    choices = {
        "causal": True,
        "window": (draw(lengths), 0),
        "softcap": 30.0,
        "dropout": 0.1,
        "mask": _meta(
            draw(st.sampled_from([1, q_len])), k.shape[1], dtype=draw(st.sampled_from([torch.bool, *DTYPES]))
        ),
        "kv_lens": _meta(batch, dtype=torch.int32),
        "kv_indices": _meta(batch, 1, 256, dtype=torch.int32),
    }
    options = {name: choices[name] for name in draw(st.lists(st.sampled_from([*choices]), max_size=2))}
    q, v = (
        _meta(batch, q_len, kv_heads * group, dim, dtype=dtype),
        k[..., :512] if draw(st.booleans()) else cache(),
    )
    return checked_call(q, k, v, from_keywords(**options))
