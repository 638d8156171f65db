"""Random combinations of options against float64."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import paged, qkv, stored_as
from reference import check

SEEDS = st.integers(0, 2**31)


@st.composite
def calls(draw, device, dim):
    """Inputs and options, in the few head sizes that keep the count of compiled kernels down."""
    torch.manual_seed(draw(SEEDS))
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 3]))
    q_len, kv_len = draw(st.sampled_from([1, 4, 67, 140])), draw(st.integers(1, 60)) * 8
    heads = kv_heads * group
    q, k, v = qkv(device, q_len, kv_len, dim, batch=batch, heads=heads, kv_heads=kv_heads)
    side = st.none() | st.integers(0, 200)

    def integers(low, high):
        return torch.randint(low, high, (batch,), dtype=torch.int32, device=device)

    def mask():
        shape = [size if draw(st.booleans()) else 1 for size in (batch, heads, q_len)]
        patches = torch.rand(*shape, kv_len // 100 + 1, device=device) < 0.6
        visible = patches.repeat_interleave(100, -1)[..., :kv_len].contiguous()
        return (
            visible
            if draw(st.booleans())
            else torch.randn_like(visible, dtype=q.dtype).where(visible, -math.inf)
        )

    choices = {
        "causal": lambda: True,
        "window": lambda: (draw(side), draw(side)),
        "q_offset": lambda: integers(-50, kv_len) if draw(st.booleans()) else draw(st.integers(-50, kv_len)),
        "kv_lens": lambda: integers(0, kv_len + 20),
        "scale": lambda: draw(st.sampled_from([0.3, -0.1])),
        "mask": mask,
        "softcap": lambda: 5.0,
        "alibi_slopes": lambda: torch.rand(heads, device=device) / 4,
        "sinks": lambda: torch.randn(heads, device=device) * 5,
    }
    return q, k, v, {name: make() for name, make in choices.items() if draw(st.booleans())}


@settings(max_examples=40)
@given(data=st.data())
def test_score_options_combine(device, data):
    q, k, v, options = data.draw(calls(device, 40))
    check(q, k, v, **options)


@settings(max_examples=25)
@given(data=st.data())
def test_score_options_combine_with_formats_pages_and_selection(general_device, data):
    q, k, v, options = data.draw(calls(general_device, 32))
    format, page_size = data.draw(st.sampled_from([None, "q4_0"])), data.draw(st.sampled_from([None, 1, 8]))
    k, v = paged((k, v), page_size, format) if page_size else (stored_as(k, format), stored_as(v, format))
    if data.draw(st.booleans()):
        shape = (len(q), q.shape[1] if q.shape[1] < 10 else 1, 90)
        options["kv_indices"] = torch.randint(
            -5, k.shape[1] + 5, shape, dtype=torch.int32, device=general_device
        )
    check(q, k, v, **options)
